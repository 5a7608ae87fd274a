"""What the guide to extending perstep shows works, from outside the package."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field

import perstep
from perstep.formats.training_data import from_log
from perstep.trainer.run_folder import RunFolder

from helpers import ROOT, advantages, episode, near
from manual import shown
from scripted_judge import Scripted, actions, marks, told

EXAMPLE = ROOT / "examples" / "first_fix"
COINS = f"{ROOT}/tests/games.py:ForkedCoins"


@pytest.fixture
def train(model_folder, tmp_path):

    def run(method, **settings):
        small = {"updates": 1, "tasks": 3, "eval_episodes": 1, "out": tmp_path / "run"}
        summary = perstep.train(env=COINS, model=model_folder, method=method, **small | settings)
        return RunFolder(summary.out)

    return run


@pytest.fixture
def asking(monkeypatch):
    def use(say):
        model = Scripted(say)
        monkeypatch.setattr("perstep.models.loading._open_local", lambda *_: model)
        return model

    return use


def prefers_right(prompt, _):
    better = "right" if actions(prompt)[-1][1] == "left" else None
    return json.dumps({"reason": "Keep right.", "better_action": better})


def test_the_new_paper_is_shown_whole_and_takes_about_forty_lines():
    code, recipe = (path.read_text() for path in sorted(EXAMPLE.glob("first_fix.*")))
    assert shown("extending", "python", "def first_fixes") == code
    assert shown("extending", "toml", "first_fixes") == recipe
    assert len((code + recipe).splitlines()) <= 40


def test_the_stages_shown_are_those_printed(cli):
    printed = cli(f"methods {EXAMPLE}/first_fix.toml")[1]
    assert " ".join(shown("extending", "text").split()) in " ".join(printed.split())


@pytest.mark.slow
def test_the_new_paper_teaches_what_its_judge_prefers(train, asking):
    asking(prefers_right)
    settings = {"updates": 6, "learning_rate": 0.01, "judge_model": "reviewer", "judge_scale": 3}
    folder = train(str(EXAMPLE / "first_fix.toml"), **settings)
    pairs = from_log(perstep.read(folder.examples(1))).pairs
    sides = {(pair.chosen.steps[-1].text, pair.rejected.steps[-1].text) for pair in pairs}
    failures = [e for e in perstep.read(folder.episodes(1)) if not e.success]
    lefts = [[step.text for step in failure.steps].count("left") for failure in failures]
    assert sides == {("right", "left")}
    assert len(pairs) == folder.rows()[0]["first_fixes_pairs"] == sum(min(n, 2) for n in lefts)
    scores = [row["reviewer_mean"] for row in folder.rows()]
    assert scores[0] < 0.5 < 0.9 < scores[-1]


def test_the_general_transforms_shown_train(train, tmp_path):
    (tmp_path / "mine.py").write_text("def is_short(episode):\n    return len(episode.steps) < 9")
    (tmp_path / "mine.toml").write_text(shown("extending", "toml", "make_pairs"))
    [row] = train(str(tmp_path / "mine.toml")).rows()
    assert min(row["make_pairs_pairs"], row["make_sft_examples"], row["grad_norm"]) > 0


def test_the_rollout_stage_shown_trains(train, tmp_path):
    (tmp_path / "mine.py").write_text(shown("extending", "python", "def longer"))
    (tmp_path / "mine.toml").write_text(shown("extending", "toml", "mine.py:longer"))
    rows = train(str(tmp_path / "mine.toml"), updates=2, tasks=2, samples=4).rows()
    assert [(row["truncated"], row["other_endings_added"]) for row in rows] == [(8, 8), (0, 8)]


def test_the_estimators_shown_run_and_take_at_most_twenty_lines(tmp_path):
    code = [shown("extending", "python", f"def {name}") for name in ("return_to_go", "judged")]
    assert max(len(block.splitlines()) for block in code) <= 20
    (mine := tmp_path / "mine.py").write_text("".join(code))
    log = [episode(1, "sa"), episode(0, "sb")]
    assert advantages(log, f"{mine}:return_to_go", gamma=0.8) == [[0.4, 0], [-0.4, 0]]
    log = [{"task": "t", "outcome": 1, "steps": [{"judge": score}]} for score in (3, 1, None)]
    assert advantages(log, f"{mine}:judged") == near([[0.5], [-0.5], [None]])


class Politeness(BaseModel):
    is_polite: bool


def politely(prompt, _):
    said = " ".join(text for _, text in actions(prompt))
    return "No idea." if "mumble" in said else json.dumps({"is_polite": "oops" not in said})


@perstep.llm_judge("Was the agent polite up to step {step}?", Politeness)
def polite(answer, *, penalty: float = 1.0):
    return 0 if answer.is_polite else -penalty


def test_an_llm_judge_sees_no_later_step_and_takes_settings(asking):
    model = asking(politely)
    [judged] = perstep.judge([told("hi", "oops", "mumble")], polite, judge_model="m", penalty=2)
    assert marks(judged) == [0, -2, None]
    assert "missing" in judged.steps[2].feedback[0].meta
    first = next(prompt for prompt in model.prompts if "up to step 1?" in prompt)
    assert ("oops" in first, "seen 0" in first, '"is_polite"' in first) == (False, False, True)


def test_an_llm_judge_of_whole_episodes_asks_once_and_its_question_can_be_replaced(asking):
    model = asking(politely)

    @perstep.llm_judge("Was the agent polite?", Politeness, unit="episode")
    def courteous(answer):
        return answer.is_polite

    log = [told("hi", "bye"), told("hi", "oops")]
    judged = perstep.judge(log, courteous, judge_model="m", judge_prompt="Was it {kind}?")
    assert [(e.feedback[0].source, e.feedback[0].score) for e in judged] == [
        ("courteous", 1),
        ("courteous", -1),
    ]
    assert ["Was it {kind}?" in prompt for prompt in model.prompts] == [True, True]


@pytest.mark.parametrize(("schema", "unit"), [(dict, "step"), (Politeness, "token")])
def test_an_llm_judge_with_a_wrong_schema_or_unit_is_refused(schema, unit):
    with pytest.raises(perstep.InputError, match="an LLM judge's"):
        perstep.llm_judge("Polite?", schema, unit=unit)


def test_a_judge_may_be_async_and_return_or_yield():
    async def returns(episodes):
        return [(episodes[0], 1)]

    async def yields(episodes):
        yield episodes[0], 2

    [judged] = perstep.judge([told("hi")], [returns, yields])
    assert [(f.source, f.score) for f in judged.feedback] == [("returns", 1), ("yields", 2)]


def test_an_llm_judge_shows_the_shape_of_its_answer_and_not_the_schema(asking):
    class Issue(BaseModel):
        kind: Literal["rude", "vague"]
        causes: list["Issue"]

    class Report(BaseModel):
        grade: int = Field(ge=1, le=5, description="5 is best")
        note: str | None
        issues: list[Issue]

    @perstep.llm_judge("How was it?", Report)
    def graded(report):
        return report.grade

    model = asking(lambda *_: '{"grade": 4, "note": null, "issues": []}')
    assert marks(perstep.judge([told("hi")], graded, judge_model="m")[0]) == [4]
    assert model.prompts[0].endswith(
        'How was it?\nEnd with one line of JSON: {"grade": WHOLE NUMBER from 1 up to 5 (5 is best)'
        ', "note": TEXT or null, "issues": [{"kind": "rude" or "vague", '
        '"causes": [{...}, ...]}, ...]}'
    )
