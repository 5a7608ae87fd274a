"""Programs that own their loop, played and trained as environments."""

import asyncio
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import httpx
import openai
import pydantic
import pytest

import perstep
from perstep.api.rollouts import policy_of
from perstep.core.errors import InputError
from perstep.core.settings import PolicySettings, RunSettings
from perstep.models.local import LocalModel
from perstep.rollout.branches import Branch
from perstep.serve.agent import AgentEnv
from perstep.serve.agents import threaded

import helpers
import tiny
from players import rollouts_in, roots
from servers import FakeServer, completion

encode = tiny.tokenizer().encode
http = httpx.Client(trust_env=False, timeout=60)


def play(run, *arguments, **settings):
    return helpers.play(partial(AgentEnv, run), *arguments, **settings)


def post(url, *texts, **options):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
    return http.post(f"{url}/chat/completions", json={"messages": messages} | options)


def say(url, *texts, **options):
    return (
        post(url, *texts, **options).raise_for_status().json()["choices"][0]["message"]["content"]
    )


def returning(value):
    return lambda task, url: [say(url, "hi"), value][-1]


@pytest.mark.parametrize(
    ("value", "outcome", "success"),
    [
        (0.5, 0.5, False),
        (True, 1, True),
        (None, None, None),
        (float("nan"), None, None),
        ({"success": False}, 0, False),
        ({"outcome": 0.2, "success": True, "feedback": "close", "reference": 3}, 0.2, True),
    ],
)
def test_what_an_agent_returns_is_the_outcome(value, outcome, success):
    [episode] = play(returning(value))
    assert (episode.status, episode.outcome, episode.success) == ("done", outcome, success)
    if outcome == 0.2:
        assert (episode.feedback[0].text, episode.reference) == ("close", 3)


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (returning("1"), "must return a number"),
        (returning({"reward": 1}), "reward"),
        (returning(float("inf")), "finite"),
        (lambda task, url: say(url, "hi") and 1 / 0, "the agent raised ZeroDivisionError"),
        (lambda task, url: sys.exit(), "the agent raised SystemExit"),
        (lambda task, url: 1, "without calling the model"),
    ],
)
def test_a_broken_agent_fails_and_is_not_scored(run, reason):
    [episode] = play(run)
    assert (episode.status, episode.score) == ("failed", None)
    assert reason in episode.reason


@pytest.mark.parametrize("awaits", [True, False])
def test_a_hung_agent_fails_and_is_stopped(awaits, monkeypatch):
    monkeypatch.setattr(threaded, "GRACE", 0.2)
    stopped = threading.Event()

    async def run(task, url):
        try:
            while True:
                await asyncio.sleep(60) if awaits else time.sleep(0.01)
        finally:
            stopped.set()

    [episode] = play(run, step_timeout=1)
    assert (episode.status, "hung" in episode.reason) == ("failed", True)
    assert stopped.wait(60)


def test_agents_that_block_stall_nobody_and_each_has_its_own_url():
    together, urls = threading.Barrier(4), []

    async def run(task, url):
        client = openai.OpenAI(base_url=url, api_key="unused")
        messages = [{"role": "user", "content": str(task["seed"])}]
        client.chat.completions.create(model="m", messages=messages)
        urls.append(url)
        together.wait(60)
        return task["seed"]

    episodes = play(run, tasks=4)
    assert [(e.messages[0]["content"], e.outcome) for e in episodes] == [
        (str(i), i) for i in range(4)
    ]
    assert len(set(urls)) == 4
    assert post(urls[0], "late").status_code == 404


def test_sampled_ids_outlive_a_summary_and_a_branch(says):
    """Pitfall: two replies read "cat", but the model wrote one of them as "ca" and "t"."""
    split, whole = [*encode("ca"), *encode("t")], encode("cat")
    says(whole, split, "so far", "go", "go")

    def run(task, url):
        first = say(url, "one")
        second = say(url, "one", first, "two")
        summary = say(f"{url}/roles/scribe", "Sum up.")
        return len(say(url, summary, f"{second}\n", "three"))

    rollouts = rollouts_in(partial(AgentEnv, run), LocalModel(tiny.engine(), PolicySettings()))
    [episode] = roots(rollouts)
    assert [step.agent for step in episode.steps] == [None, None, "scribe", None]
    assert [step.context is None for step in episode.steps] == [True, True, False, False]
    before = encode("<|im_start|>user\nso far<|im_end|>\n<|im_start|>assistant\n")
    assert episode.steps[3].tokens.context[: len(before) + 3] == [*before, *split, tiny.END]
    from_disk = perstep.Episode.model_validate_json(episode.model_dump_json())
    [branch] = rollouts.branch([Branch(from_disk, 3)], "b")
    assert (branch.steps[3].tokens.context, branch.outcome) == (episode.steps[3].tokens.context, 2)


def test_a_replay_that_shows_the_policy_something_else_is_an_error():
    words = iter("ab")

    def run(task, url):
        say(url, "hi")
        say(url, next(words), "an example", "more")

    rollouts = rollouts_in(partial(AgentEnv, run), helpers.Repeater())
    with pytest.raises(InputError, match="diverged: the context of step 2"):
        rollouts.branch([Branch(roots(rollouts)[0], 1)], "b")


def test_parallel_requests_and_choices_are_steps_and_feedback_finds_them():
    def run(task, url):
        with ThreadPoolExecutor(3) as pool:
            answers = list(pool.map(lambda text: post(url, text, n=2).json(), "123"))
        say(url, "last")
        for reward, answer in enumerate(answers, 1):
            note = {"completion": answer["id"], "choice": 1, "reward": reward, "text": "good"}
            http.post(f"{url}/feedback", json=note).raise_for_status()
        return 1

    [episode] = play(run)
    seen = [((s.context or episode.messages)[0]["content"], s.reward) for s in episode.steps]
    assert sorted(seen[1::2]) == [("1", 1), ("2", 2), ("3", 3)]
    assert (len(seen), episode.score) == (7, 7)
    assert [len(step.feedback) for step in episode.steps] == [0, 1, 0, 1, 0, 1, 0]


def test_a_client_that_times_out_and_asks_again_makes_one_step():
    gave_up, began = threading.Event(), threading.Event()

    class Slow:
        @contextmanager
        def conversation(self, seed, past=()):
            async def act(*_):
                began.set()
                await asyncio.to_thread(gave_up.wait, 60)
                return perstep.Step(action="at last")

            yield act

    async def run(task, url):
        async with httpx.AsyncClient(trust_env=False) as client:
            body = {"messages": [{"role": "user", "content": "hi"}]}
            first = asyncio.create_task(client.post(f"{url}/chat/completions", json=body))
            await asyncio.to_thread(began.wait, 60)
            first.cancel()
        for _ in range(3):  # by which time the endpoint has seen the client go
            http.get(f"{url}/models")
        gave_up.set()
        return say(url, "hi") == "at last"

    [episode] = play(run, Slow())
    assert (len(episode.steps), episode.outcome) == (1, 1)


def test_past_max_steps_an_agent_gets_to_score_itself():
    def until_silence(task, url):
        while say(url, "more"):
            pass
        return 0.25

    def for_ever(task, url):
        while True:
            say(url, "more")

    for run, outcome in [(until_silence, 0.25), (for_ever, None)]:
        [episode] = play(run, max_steps=2)
        assert (episode.status, len(episode.steps), episode.outcome) == ("truncated", 2, outcome)


def test_a_reward_for_the_blank_reply_past_max_steps_lands_on_no_step():
    def run(task, url):
        for _ in range(3):
            note = {"step": -1, "reward": 1 if say(url, "more") else -1}
            http.post(f"{url}/feedback", json=note).raise_for_status()
        return 0

    [episode] = play(run, max_steps=2)
    assert (episode.outcome, [step.reward for step in episode.steps]) == (0, [1, 1])


def test_an_agent_that_fails_keeps_its_feedback_but_has_no_outcome():
    def run(task, url):
        for text in ("good", "bad"):
            say(url, "hi")
            http.post(f"{url}/feedback", json={"step": -1, "reward": 2, "text": text, "outcome": 1})
        raise KeyError

    [episode] = play(run)
    assert (episode.status, episode.outcome, episode.success) == ("failed", None, None)
    assert [(s.reward, s.feedback[0].text) for s in episode.steps] == [(2, "good"), (2, "bad")]


def test_the_policy_is_shown_the_schema_of_structured_output():
    class City(pydantic.BaseModel):
        city: str

    def run(task, url):
        client, asked = openai.OpenAI(base_url=url, api_key="unused"), "Where?"
        messages = [{"role": "user", "content": asked}]
        chat = client.chat.completions.parse(model="m", messages=messages, response_format=City)
        other = client.responses.parse(model="m", instructions="Hi.", input=asked, text_format=City)
        return chat.choices[0].message.parsed == other.output_parsed == City(city="Oslo")

    [episode] = play(run, helpers.Repeater('{"city": "Oslo"}'))
    first, second = episode.messages[0]["content"], episode.steps[1].context[0]["content"]
    assert (episode.outcome, second) == (1, f"Hi.\n\n{first}")
    assert json.loads(first[first.index("{") :])["required"] == ["city"]


def test_the_run_decides_how_to_sample_and_says_so(says):
    says("go; left; up")
    heard = []

    def run(task, url):
        heard.append(post(url, "hi", temperature=0, stop=";"))

    [episode] = play(run, LocalModel(tiny.engine(), PolicySettings(temperature=0.5)))
    tokens, [answer] = episode.steps[0].tokens, heard
    assert (tokens.temperature, episode.steps[0].text) == (0.5, "go; left; up")
    assert answer.headers["x-perstep-ignored"] == "stop, temperature"
    assert answer.json()["choices"][0]["message"]["content"] == "go"
    assert answer.json()["usage"]["total_tokens"] == len(tokens.context + tokens.action)


@pytest.mark.parametrize(("of_the_run", "written"), [(None, 3), (2, 2)])
def test_an_agents_limit_holds_unless_the_run_has_one_and_a_cut_is_told(says, of_the_run, written):
    says("a long reply that goes on and on")
    heard = []

    def run(task, url):
        heard.append(post(url, "hi", max_tokens=3).json()["choices"][0]["finish_reason"])
        answer = http.post(f"{url}/responses", json={"input": "hi", "max_output_tokens": 3}).json()
        heard.extend([answer["status"], answer["incomplete_details"]])

    [episode] = play(run, LocalModel(tiny.engine(), PolicySettings(max_tokens=of_the_run)))
    assert [len(step.tokens.action) for step in episode.steps] == [written, written]
    assert heard == ["length", "incomplete", {"reason": "max_output_tokens"}]


def test_an_agents_limit_reaches_a_server_for_that_request_alone():
    def run(task, url):
        answers = [post(url, "hi", max_completion_tokens=20_000), post(url, "hi")]
        return [a.json()["choices"][0]["finish_reason"] for a in answers] == ["length", "stop"]

    with FakeServer([completion("rm -rf /", finish_reason="length"), "ok"]) as server:
        [episode] = play(run, policy_of(RunSettings(model=server.url)))
    first, second = (body["max_tokens"] for body in server.requests)
    assert (first, second < first, episode.outcome) == (20_000, True, 1)


def test_run_plays_an_agent_file_on_rows_with_a_server_as_the_policy(cli, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"word": "yes"}\n{"word": "no"}\n')
    (tmp_path / "mine.py").write_text(
        "import openai\n"
        "def run(task, base_url):\n"
        "    client = openai.OpenAI(base_url=base_url, api_key='unused')\n"
        "    return client.responses.create(model='m', input='?').output_text == task['word']\n"
        "def lone(): ...\n"
    )
    with FakeServer("yes") as server:
        command = f"run --model {server.url} --set env.data=tasks.jsonl --agent mine.py"
        assert "or (task, base_url), but takes ()" in cli(f"{command}:lone")[2]
        assert cli(f"{command}:run --out out.jsonl")[0] == 0
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert sorted(json.loads(line)["outcome"] for line in lines) == [0, 1]


def test_the_agent_in_the_docs_runs(tmp_path):
    page = (helpers.ROOT / "docs" / "servers.md").read_text()
    (tmp_path / "shown.py").write_text(page.split("```python\n")[1].partition("```")[0])
    episodes = play(f"{tmp_path}/shown.py:run", helpers.Repeater("1"), tasks=2)
    assert [(len(episode.steps), episode.outcome) for episode in episodes] == [(1, 1), (2, 0)]
