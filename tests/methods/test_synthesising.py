"""What a teacher writes is checked, and what it was told stays out of the examples."""

import json
from functools import partial

import pytest
from retried import Guess
from shop import SPECS, clerk, simulator, writer

from perstep import Episode, InputError
from perstep.core.episode import text_of
from perstep.core.steps import Call, calls, is_cut
from perstep.envs.apis import Apis
from perstep.envs.schemas import call_fault
from perstep.methods.refed import like_the_seeds
from perstep.rollout.plan import Plan
from perstep.rollout.tasks import Tasks
from perstep.transforms.demonstrations import demonstrations
from perstep.transforms.sft import good_steps, successes

from helpers import play
from players import rollouts_in
from scripted_judge import Scripted
from servers import FakeServer
from training import imitated_steps, weighted


@pytest.fixture
def shop(monkeypatch):
    def make(say=simulator, specs=SPECS, **settings):
        chat = Scripted(say)
        monkeypatch.setattr("perstep.models.loading._open_local", lambda *_: chat)
        return partial(Apis, specs, "simulator", **settings)

    return make


def demonstrated(env, say, tasks=6, **settings):
    plan = Plan(1, Tasks(0).held_out(tasks), rollouts_in(env, samples=1), Tasks(0))
    return demonstrations(plan, Scripted(say), **settings), plan.metrics


def test_tasks_walk_from_what_a_tool_returns_to_what_another_takes(shop):
    log, _ = demonstrated(shop(chain=3, requests=2), clerk, tasks=12)
    order = ["find_customer", "latest_order", "cancel_order"]
    walks = [walk for episode in log for walk in episode.reference["tools"]]
    assert {tuple(walk) for walk in walks} == {tuple(order[n:]) for n in range(3)}
    for episode in log:
        made = [call.name for step in episode.steps for call in calls(step)]
        assert (made, episode.outcome) == ([n for w in episode.reference["tools"] for n in w], 1)


def test_a_refused_draft_and_its_error_are_in_no_example(shop):
    log, counts = demonstrated(shop(), clerk)
    made = [call for episode in log for step in episode.steps for call in calls(step)]
    assert counts == {"rewritten": len(made), "refused": 0}
    assert "sloppy" not in (text := "".join(episode.model_dump_json() for episode in log))
    assert "That was refused" not in text
    assert imitated_steps(successes(log)[0].examples) == [s for e in log for s in e.steps]


def test_a_step_that_never_passes_is_context_for_its_correction(shop):
    log, counts = demonstrated(shop(), clerk, rewrites=0)
    steps = [step for episode in log for step in episode.steps]
    refused = [step for step in steps if "sloppy" in step.text]
    assert counts["refused"] == len(refused) > 0
    assert all(text_of(step.observation).startswith("Error: ") for step in refused)
    assert imitated_steps(successes(log)[0].examples) == [s for s in steps if s not in refused]


def test_a_teachers_reply_that_fills_its_room_is_not_taught_as_ended(shop):
    log, _ = demonstrated(shop(), lambda _, seed: "word " * (2000 if seed % 2 else 1))
    assert {(len(e.steps[0].text), is_cut(e.steps[0])) for e in log} == {(10000, True), (5, False)}


def test_an_agent_that_calls_nothing_fails(shop):
    assert [episode.outcome for episode in play(shop())] == [0]


def test_a_simulator_that_cannot_keep_to_the_schema_fails_the_episode(shop):
    log, _ = demonstrated(shop(lambda prompt, _: simulator(prompt.split("That was")[0], 0)), clerk)
    assert {episode.status for episode in log} == {"failed"}
    assert "is a required property" in log[0].reason


def test_the_users_check_and_the_choices_are_held_to(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "def echoes(reply, messages):\n"
        "    return reply == messages[0]['content'], 'say ' + messages[0]['content']\n"
        "def broken(reply): return 1 / 0\n"
        "def misnamed(answer): return 1\n"
    )

    def say(prompt, _):
        told = prompt.partition("refused: say ")[2].split()
        return told[0] if told else "left" if "one of: left, right" in prompt else "up"

    log, counts = demonstrated(Guess, say, step_check=f"{file}:echoes")
    assert [(len(episode.steps), episode.success) for episode in log] == [(1, True)] * 6
    assert counts["rewritten"] == 6 + sum(episode.steps[0].text == "right" for episode in log) > 6
    assert "ZeroDivisionError" in demonstrated(Guess, say, step_check=f"{file}:broken")[0][0].reason
    with pytest.raises(InputError, match="takes 'answer'"):
        demonstrated(Guess, say, step_check=f"{file}:misnamed")


@pytest.mark.parametrize(
    ("name", "arguments", "fault"),
    [
        ("cancel_order", {"order_id": 1}, None),
        ("cancel_order", {"order_id": "1"}, "order_id: '1' is not of type 'integer'"),
        ("cancel_order", {}, "'order_id' is a required property"),
        ("cancel_order", {"order_id": 1, "now": True}, "'now' was unexpected"),
        ("cancel_order", "{broken", "must be a JSON object"),
        ("cancel_orders", {}, "Did you mean 'cancel_order'"),
    ],
)
def test_a_call_is_held_to_its_schema(name, arguments, fault):
    found = call_fault(Call(name, arguments), json.loads(SPECS.read_text()))
    assert fault in found if fault else found is None


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        ([], "must list tools"),
        ([{"description": "x"}], "tool 1: name"),
        ([{"name": "a"}, {"function": {"name": "a"}}], "two tools named 'a'"),
        ({"tools": [{"name": "a", "inputSchema": {"type": "text"}}]}, "a: .*not valid"),
        ([{"name": "a", "returns": {"$ref": "#"}}], "does not end"),
    ],
)
def test_bad_specifications_are_refused(shop, tmp_path, specs, cause):
    (file := tmp_path / "specs.json").write_text(json.dumps(specs))
    with pytest.raises(InputError, match=cause):
        shop(specs=file)().preflight([])


def test_a_schema_that_names_a_url_is_not_fetched():
    with FakeServer(models=["fetched"]) as server:
        tool = {"name": "a", "parameters": {"$ref": f"{server.url}/models"}}
        with pytest.raises(InputError, match=r"\$ref"):
            call_fault(Call("a", {}), [tool])


def seed(outcome=None):
    opening = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Why?"}]
    return Episode(messages=opening, steps=[{"action": "Because."}], outcome=outcome)


def test_feedback_on_a_seed_is_asked_once_and_guides_every_new_example():
    chat = Scripted(writer)
    data, counts = like_the_seeds(good_steps([seed(1), seed(0)]), chat, variants=3)
    assert counts == {"seeds": 1, "lost": 0}
    assert sum("Say what makes it so" in prompt for prompt in chat.prompts) == 2
    assert [(text_of(e.episode.messages), *weighted(e)[0]) for e in data.examples[1:]] == [
        (f"Be kind.\nQuestion {n}?", f"Polished answer {n}.", 1) for n in range(3)
    ]


def test_examples_that_repeat_are_counted_as_lost():
    chat = Scripted(lambda prompt, _: writer(prompt, 0))
    assert like_the_seeds(good_steps([seed()]), chat, variants=3)[1] == {"seeds": 1, "lost": 2}
