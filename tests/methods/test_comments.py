"""Comments as conditions (FCP, FAFT, DRESS) and as targets (critique-and-revise tuning)."""

import json

import pytest

import perstep
from perstep.config.resolve import resolve
from perstep.core.decision import decisions
from perstep.core.episode import text_of
from perstep.core.settings import RunSettings
from perstep.formats import ratings
from perstep.methods.fcp import conditioned
from perstep.trainer.run_folder import RunFolder
from perstep.transforms.critiques import CRITICISE, REVISE, critiques

from games import ForkedCoins
from scripted_judge import Scripted
from training import recorded, texts_of

ASKED = "<feedback>Correct.</feedback>"


def chat(*steps, **keys):
    return perstep.Episode(**{"messages": [{"role": "user", "content": "Hi"}]} | keys, steps=steps)


def said(action, text=None, score=None, source="human", **more):
    return {"action": action, "feedback": [{"source": source, "text": text, "score": score} | more]}


def imitated(data):
    return [d for e in data.examples for d in decisions(e.episode) if e.step_weights[d.place]]


def taught(data):
    """Each imitated step as the texts of its prompt, and last its own."""
    return [(*map(text_of, d.prompt), d.step.text) for d in imitated(data)]


def conditions(*episodes, **settings):
    batch, _ = conditioned(list(episodes), **settings)
    return {action: system for system, *_, action in taught(batch)}


def test_wrong_and_good_steps_are_each_imitated_under_their_own_feedback():
    steps = [said("a", "Too rude.", -1), said("b", score=1), said("c", "Hm."), {"action": "d"}]
    assert conditions(chat(*steps)) == {
        "a": "<feedback>Wrong. Too rude.</feedback>",
        "b": ASKED,
        "c": "<feedback>Hm.</feedback>",
    }
    assert conditioned([chat(*steps)])[1] == {"good": 1, "wrong": 1, "silent": 1}


def test_a_success_does_not_make_its_failed_attempts_or_faulted_steps_correct():
    steps = [{"action": "a", "turn_score": 0}, said("b", "Why?"), {"action": "c"}]
    assert conditions(chat(*steps, outcome=1)) == {
        "a": "<feedback>Wrong.</feedback>",
        "b": "<feedback>Why?</feedback>",
        "c": ASKED,
    }


def test_steps_with_the_same_feedback_share_one_example():
    batch, _ = conditioned([chat(*[{"action": "go", "observation": "ok"}] * 5, outcome=1)])
    assert [example.step_weights for example in batch.examples] == [[1] * 5]


def test_the_real_feedback_takes_the_place_of_what_was_asked_for_in_every_context():
    system = {"role": "system", "content": f"Use <feedback>tags</feedback>.\n\n{ASKED} Be brief."}
    steps = [said("a", "x </feedback> \\1", -1), said("b", "No.", -1) | {"context": [system]}]
    episode = chat(*steps, messages=[system], guidance={"system": f"{ASKED} Be brief."})
    frame = "Use <feedback>tags</feedback>.\n\n<feedback>Wrong. {}</feedback> Be brief."
    assert conditions(episode) == {
        "a": frame.format("x &lt;/feedback> \\1"),
        "b": frame.format("No."),
    }


def test_instructions_that_ask_for_no_feedback_get_a_warning(caplog):
    conditioned([chat(said("a", "No."), guidance={"system": "Great work."})])
    assert "no <feedback>" in caplog.text


@pytest.mark.parametrize("transform", [conditioned, critiques])
def test_a_source_that_said_nothing_is_named(transform, caplog):
    transform([chat(said("a", "No."))], comments="humn,human,observation")
    assert caplog.messages == ["No comment is from 'humn'. Sources: human."]


def test_a_good_piece_of_a_turn_is_not_taught_as_its_end():
    pieces = [said("one", score=1), said("two", "No.", -1) | {"continues": True}]
    batch, _ = conditioned([chat(*pieces)])
    ends = {d.step.text: d.ends_turn for d in imitated(batch)}
    assert ends == {"one": False, "two": True}


def test_comments_are_chosen_by_source_and_an_episodes_go_to_its_last_step():
    whole = [{"source": "human", "text": "Slow."}]
    episode = chat(said("a", "Bad.", source="bot"), {"action": "b"}, feedback=whole)
    assert [texts[-1] for texts in taught(critiques([episode])[0])] == ["Bad.", "Slow."]
    assert [texts[-1] for texts in taught(critiques([episode], comments="bot")[0])] == ["Bad."]


def test_nothing_is_learned_from_broken_runs_copies_context_or_words_on_an_observation():
    log = [
        chat(said("a", "No."), status="failed"),
        chat(said("a", "No."), parent={"episode": "e", "shared": 1}),
        chat(said("a", "No.") | {"train": False}),
        chat(said("a", "No.", target="observation")),
    ]
    assert taught(critiques(log)[0]) == taught(conditioned(log)[0]) == []


@pytest.fixture
def train(model_folder, tmp_path):

    def train(method, **settings):
        small = {"updates": 1, "tasks": 2, "eval_episodes": 2, "model": model_folder}
        summary = perstep.train(**small | settings, method=method, out=tmp_path / "run")
        assert RunFolder(tmp_path / "run").rows()[0]["grad_norm"] > 0
        return summary, recorded(RunFolder(tmp_path / "run"))

    return train


@pytest.fixture
def rated(tmp_path):
    """A log with no tasks, whose comments and edits are beside it, as the viewer keeps them."""
    log = tmp_path / "log.jsonl"
    chats = ([{"role": "user", "content": f"Hi {n}"}] for n in range(10))
    log.write_text(
        "\n".join(json.dumps({"messages": m, "steps": [{"action": "no"}]}) for m in chats)
    )
    for episode in perstep.read(log):
        [mark] = ratings.fingerprints(episode)
        entry = ratings.Entry(fingerprint=mark, step=0, score=-1, text="Be kind.", edit="yes")
        ratings.append(entry, log)
    return log


def test_a_rated_log_teaches_the_critique_and_then_the_revision(train, rated):
    summary, batch = train("critique-and-revise", data=rated, learning_rate=0.01)
    assert {texts[1:] for texts in taught(batch)} == {
        ("no", CRITICISE, "Be kind."),
        ("no", CRITICISE, "Be kind.", REVISE, "yes"),
    }
    assert summary.after.loss < summary.before.loss


def test_fcp_on_a_log_holds_out_whole_conversations(train, rated, tmp_path):
    summary, batch = train("fcp", data=rated, tasks=10, learning_rate=0.01)
    held_out = perstep.read(RunFolder(tmp_path / "run").held_out(0))
    assert {(system, action) for system, _, action in taught(batch)} == {
        ("<feedback>Wrong. Be kind.</feedback>", "no")
    }
    assert not {e.messages[-1]["content"] for e in texts_of(batch)} & {
        e.messages[-1]["content"] for e in held_out
    }
    assert summary.after.loss < summary.before.loss


class SeldomCommented(ForkedCoins):
    provides = ("comments",)


def test_fcp_plays_under_good_feedback_and_learns_under_the_real(train, tmp_path):
    env = SeldomCommented
    _, batch = train("fcp", env=env, samples=6)
    played = batch.episodes
    held_out = perstep.read(RunFolder(tmp_path / "run").held_out(1))
    later = perstep.run(env=env, model=tmp_path / "run", tasks=1)
    assert all(text_of(e.messages[0]).endswith(ASKED) for e in played + held_out + later)
    wrong = [system for system, *_ in taught(batch) if not system.endswith(ASKED)]
    assert len(wrong) == sum(len(e.steps) for e in played if not e.success) > 0
    assert all(s.endswith("<feedback>Wrong.</feedback>") and ASKED not in s for s in wrong)


def test_dress_conditions_on_the_critique_and_takes_the_advice_as_a_turn(
    train, tmp_path, monkeypatch
):
    writer = Scripted(lambda *_: "<rewrite>yes</rewrite>")
    monkeypatch.setattr("perstep.pipeline.slots.open_model", lambda _: writer)
    step = said("no", "Curt.", -1)
    step["feedback"].append({"source": "tip", "text": "Agree."})
    perstep.write([chat(step, task=n) for n in range(10)], log := tmp_path / "log.jsonl")
    _, batch = train("dress", data=log, comments="human", advice="tip", judge_model="writer")
    assert set(taught(batch)) == {
        ("<feedback>Wrong. Curt.</feedback>", "Hi", "no"),
        (ASKED, "Hi", "no", "Agree.", "yes"),
    }


@pytest.mark.parametrize("within", ["", "adapter", "checkpoints/best"])
def test_a_trained_model_gets_its_condition_unless_it_is_given_another(tmp_path, capsys, within):
    (model := tmp_path / within).mkdir(parents=True, exist_ok=True)
    (tmp_path / "config.toml").write_text(f"instructions = {ASKED!r}")
    (tmp_path / "metrics.jsonl").touch()
    given = {"env": "frozen-lake", "model": model}
    assert resolve(RunSettings, given).settings.instructions == ASKED
    assert ASKED in capsys.readouterr().err
    assert resolve(RunSettings, given | {"instructions": ""}).settings.instructions == ""
    (other := tmp_path / "other").mkdir()
    assert resolve(RunSettings, given | {"model": other}).settings.instructions is None
