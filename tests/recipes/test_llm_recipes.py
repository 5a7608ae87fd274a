"""The recipes that ask an LLM judge: in training, and on a log that holds their signal."""

from functools import partial

import pytest

import perstep
from perstep.api import judging
from perstep.trainer.run_folder import RunFolder

from helpers import ROOT, advantages, near
from scripted_judge import Scripted, judged, marks, sensible, told, trusting
from servers import FakeServer

TRAINING = """capo coach criticsearch gigppo mapo mosaic ppr rubric-rl
    safer-steer steptool tp-grpo""".split()


@pytest.fixture
def train(model_folder, tmp_path):
    """One update on a game that pays nothing, so that any credit comes from the judge."""

    def one_update(method, **settings):
        game = {"name": f"{ROOT}/tests/games.py:Coins", "pay": 0, "prize": 0}
        small = {"updates": 1, "tasks": 2, "samples": 6, "eval_episodes": 1, "dtype": "float32"}
        out = tmp_path / "run"
        perstep.train(env=game, model=model_folder, method=method, out=out, **small, **settings)
        return RunFolder(out)

    return one_update


def dislikes_left(prompt, _=None):
    """Finds fault with every "left", and grades a whole episode by its first action."""
    if '"grade"' in prompt:
        return sensible(prompt.replace('<action step="1">\nleft', '<action step="1">\noops'))
    return sensible(prompt, wrong=["left"])


@pytest.mark.parametrize("name", TRAINING)
def test_it_trains_on_the_judges_word(train, monkeypatch, name):
    chat = Scripted(dislikes_left, partial(trusting, wrong="left"))
    monkeypatch.setattr("perstep.models.loading._open_local", lambda *_: chat)
    folder = train(name)
    [row], log = folder.rows(), perstep.read(folder.path)
    assert (row["failed"], row["grad_norm"] > 0) == (0, True)
    first = {"left": [], "right": []}
    for episode in log:
        first[episode.steps[0].text].append(episode.steps[0].advantage)
    assert sum(first["left"]) / len(first["left"]) < sum(first["right"]) / len(first["right"])
    asked = len(chat.prompts)
    assert advantages(log, name) == near([[step.advantage for step in e.steps] for e in log])
    assert len(chat.prompts) == asked


def test_it_trains_with_a_judge_behind_a_server_and_resumes(train, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (criteria := tmp_path / "criteria.txt").write_text("Never go left.")
    with FakeServer(lambda body: dislikes_left(body["messages"][-1]["content"])) as server:
        folder = train("rubric-rl", judge_model=server.url, criteria=str(criteria))
        criteria.unlink()
        perstep.train(out=folder.path, resume=True, updates=2)
    assert [row["grad_norm"] > 0 for row in folder.rows()] == [True, True]
    assert all("1. Never go left." in body["messages"][0]["content"] for body in server.requests)


def test_the_confidence_critic_rates_with_earlier_votes_in_view(monkeypatch):
    chat = Scripted()
    monkeypatch.setattr("perstep.models.loading._open_local", lambda *_: chat)
    log = judging.judge_log([told("oops"), told("oops")], "confidence-critic", judge_model="m")
    assert [entry.source for entry in log[1].steps[0].feedback] == ["hindsight", "stepwise"]
    assert ["That was judged bad" in prompt for prompt in chat.prompts] == [False] * 7 + [True]


def test_sparks_labels_are_eight_criticised_votes(monkeypatch):
    chat = Scripted()
    monkeypatch.setattr("perstep.models.loading._open_local", lambda *_: chat)
    [episode] = judging.judge_log([told("a", "oops")], "spark-labels", judge_model="m")
    assert (marks(episode), len(chat.prompts)) == ([1, -1], 16)


@pytest.mark.parametrize(
    ("name", "key"),
    [("coach", "human"), ("tp-grpo", "label"), ("mapo", "reward"), ("safer-steer", "reward")],
)
def test_a_stored_signal_is_read_on_a_log(name, key, caplog):
    log = [{"task": "t", "outcome": 0, "steps": [{key: score}]} for score in (1, -1)]
    [[good], [bad]] = advantages(log, name)
    assert (bad < 0 < good, caplog.text) == (True, "")


def scored(*said, outcome, chat=None, judge="hindsight"):
    return judged(judge, chat or Scripted(), told(*said, outcome=outcome, group="g"))[0]


def test_capo_takes_its_weight_off_wrong_steps_and_nothing_off_a_lost_verdict(caplog):
    log = [scored("a", "oops", outcome=1), scored("a", "oops", outcome=0)]
    log.append(scored("a", "b", outcome=1, chat=Scripted(lambda p, _: sensible(p).split("\n")[0])))
    assert advantages(log, "capo", use_std=False) == [[0.75, 0.25], [-0.25, -0.75], [None, None]]
    assert "1 episodes lack the signal 'hindsight'" in caplog.text


def test_ppr_pays_no_step_of_a_failure_and_fines_no_step_of_a_success():
    log = [scored("a", "oops", "a", outcome=o, judge="principles") for o in (1, 0)]
    for step in (step for episode in log for step in episode.steps):
        step.meta["value"] = 0
    assert advantages(log, "ppr", gamma=0, whiten=False) == near([[1, 0, 1], [0, -1, 0]])


def test_a_grade_is_added_to_the_return_or_stands_alone():
    def credit(*outcomes):
        both = zip(("oops", "a"), outcomes, strict=True)
        log = [scored(said, outcome=outcome, judge="rubric") for said, outcome in both]
        return advantages(log, "rubric-rl", use_std=False, judge_weight=0.25)

    assert credit(1, 0) == [[0.25], [-0.25]]
    assert credit(None, None) == [[-0.25], [0.25]]
    assert credit(1, None) == [[0], [None]]
