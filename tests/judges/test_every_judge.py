"""What every judge promises: to work on logs, in training, in blame and in audit."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import perstep
from perstep.api import judging, panel
from perstep.core.episode import Parent
from perstep.core.registry import JUDGES
from perstep.core.steps import is_missing, verdict_on
from perstep.judges.rules import RULES, STEERING

import learning
from helpers import ROOT
from scripted_judge import Scripted, sensible, told, trusting

pytestmark = pytest.mark.usefixtures("no_float64")

GAME = f"{ROOT}/tests/games.py:AnnotatedCoins"
LAST = ["calibrated", "to_label", "consensus"]  # they read other judges' scores
NAMES = [name for name in JUDGES if name not in LAST] + LAST
OBJECTING = {
    *RULES,
    *STEERING,
    "formal",
    "next_message",
    "reaction",
    "to_label",
    "root_cause",
    "replay",
    "rewrite",
    "outline",
    "coped",
}
OF_THE_WHOLE = {"rubric", "aftermath", "investigator", "induced", "preference"}
OF_THE_WHOLE |= {"contrasted", "qualified_rubric", "key_steps", "world_outcome", "scan"}
REPLAYING = {"monte_carlo", "prover", "replay"}


class Versatile(Scripted):
    """Finds fault with "left", and as a prover plays "right"."""

    def __init__(self):
        super().__init__(lambda prompt, _: sensible(prompt, ["left"]), self.of_left)

    @staticmethod
    def of_left(prompt):
        return trusting(prompt, "left") if "<action" in prompt else 0.5

    async def reply(self, messages, *, choices=None, **settings):
        said = await super().reply(messages, **settings)
        return said | {"content": "right"} if choices else said

    async def probabilities(self, prompts, choices):
        return [
            odds + [0] * (len(choices) - 2)
            for odds in await super().probabilities(prompts, choices)
        ]


@pytest.fixture(scope="module", autouse=True)
def _scripted():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("perstep.models.loading._open_local", lambda *_: Versatile())
        patch.setattr("perstep.audit.labels.DRAWS", 2)
        yield


def rated(episode):
    """A copy in which "left" is labelled wrong, and that has a score to calibrate."""
    episode = episode.model_copy(deep=True)
    for step in episode.steps:
        score = -1 if "left" in step.text else 1
        step.feedback = [perstep.Feedback(source="label", kind="label", score=score)]
        step.meta["human"], step.meta["guess"] = None, score
    return episode


@pytest.fixture(scope="module")
def needs(model_folder, tmp_path_factory):
    """The settings that some judges cannot do without, and small values of some others."""
    folder = tmp_path_factory.mktemp("needs")
    examples = [rated(told("left", "right", task=f"example {n}", outcome=n % 2)) for n in range(8)]
    perstep.write(examples, folder / "examples.jsonl")
    (folder / "rubric.toml").write_text('[[criteria]]\ntext = "It keeps right."')
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(model_folder)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder / "classifier")
    AutoTokenizer.from_pretrained(model_folder).save_pretrained(folder / "classifier")
    on_log = {"data": folder / "examples.jsonl", "updates": 1, "out": folder / "prm"}
    perstep.train(model=model_folder, method="prm", **on_log)
    perstep.write(
        [learning.said(f"{n}", "left", edit="right") for n in range(4)], folder / "edits.jsonl"
    )
    on_edits = {"data": folder / "edits.jsonl", "updates": 1, "out": folder / "prm-tokens"}
    perstep.train(model=model_folder, method="token-edits", **on_edits)
    return {
        "examples": str(folder / "examples.jsonl"),
        "rubric_file": str(folder / "rubric.toml"),
        "classifier_model": str(folder / "classifier"),
        "reward_model": str(folder / "prm"),
        "calibrate": "guess",
        "question": "Did it go left?",
        "scored_by": "guess",
        "sources": "hindsight,stepwise",
        "sections": ["right"],
        "panelists": "a,b",
    } | dict.fromkeys(["value_rollouts", "value_rollouts", "forced_answers"], 1)


@pytest.fixture(scope="module")
def log(model_folder, tmp_path_factory):
    """Episodes of each shape, all of which the game can replay."""
    out = tmp_path_factory.mktemp("played") / "log.jsonl"
    played = perstep.run(env=GAME, model=model_folder, tasks=1, samples=4, out=out)
    first, *others = map(rated, played)

    def like(name, steps, **changes):
        changes = {"id": name, "steps": first.steps[:steps]} | changes
        return first.model_copy(update=changes).model_copy(deep=True)

    unknown = {"outcome": None, "success": None}
    return [
        first,
        *others,
        like("open", 2, status="open", **unknown),
        like("failed", 2, status="failed", **unknown),
        like("empty", 0, status="truncated", outcome=0, success=False),
        like("branch", 3, parent=Parent(episode=first.id, shared=1)),
    ]


def arguments(name, needs, model):
    """The judges to name, and all that they need."""
    names = ["hindsight", "stepwise", name] if name == "consensus" else [name]
    method = panel.pipelines_of([name])[name]
    given = {key: value for key, value in needs.items() if key in method.offered}
    if name == "token_rewards":
        given["reward_model"] += "-tokens"
    if method.resources or name == "consensus":
        given["model"] = str(model)
    return names, given | ({"env": GAME} if name in REPLAYING else {})


def assert_judged(name, episodes):
    """No step is passed over in silence, which would read as no objection."""
    if name not in OBJECTING | OF_THE_WHOLE:
        for episode in episodes:
            said = [verdict_on(step, name, "silent") for step in episode.own_steps]
            assert "silent" not in said, episode.id
            if None in said and -1 not in said:
                gaps = (s for s, x in zip(episode.own_steps, said, strict=True) if x is None)
                assert all(is_missing(step, name) for step in gaps), episode.id


@pytest.mark.parametrize("name", NAMES)
def test_it_works_on_a_log_of_episodes_of_every_shape(name, log, needs, model_folder, tmp_path):
    names, given = arguments(name, needs, model_folder)
    judged = perstep.judge(log, names, **given)
    assert_judged(name, judged)
    [unfinished] = [episode for episode in judged if episode.status == "open"]
    if name not in OBJECTING | {"completions", "preference"}:
        assert judging.scores(unfinished, name)
    perstep.write(judged, tmp_path / "judged.jsonl")
    assert perstep.read(tmp_path / "judged.jsonl") == judged

    blamed = judging.blame(log, names, given).failures
    assert [found.index for found in blamed] == [
        i for i, e in enumerate(log) if e.success is False or e.status == "failed"
    ]

    results = {result.name: result for result in judging.audit(log, names, [], given).results}
    if name in ("hindsight", "principles", "stepwise", "stand_in", "first_error", "consensus"):
        assert results[name].auc == 1
    assert results[name].kind == "judge"


@pytest.mark.parametrize("name", NAMES)
def test_it_reads_pieces_and_text_without_ids(name, log, needs, model_folder):
    names, given = arguments(name, needs, model_folder)
    worked = {"reference": log[0].reference, "group": "g"}
    pieces = perstep.judge(
        [
            told("Go left.\n\nSo: left", id="a", outcome=0, **worked),
            told("Go right.\n\nOr not.", id="b", status="open", **worked),
        ],
        [],
        split_at="paragraph",
    )
    assert [step.continues for step in pieces[0].steps] == [False, True]
    if name in REPLAYING:
        with pytest.raises(perstep.InputError, match="takes whole actions"):
            perstep.judge(pieces, names, **given)
        return
    judged = perstep.judge(list(map(rated, pieces)), names, **given)
    assert_judged(name, judged)
    assert name in OBJECTING or judging.feedback_from(judged[0], name)


def test_they_all_work_in_one_training_run(needs, model_folder, tmp_path):
    stages = [*(f'judge = "{name}"' for name in NAMES), 'credit = "perstep.methods.capo:capo"']
    of_tokens = f'\nsettings = {{ reward_model = "{needs["reward_model"]}-tokens" }}'
    stages[NAMES.index("token_rewards")] += of_tokens
    recipe = "".join(f"[[stages]]\n{stage}\n" for stage in [*stages, 'learn = "policy"'])
    (method := tmp_path / "all.toml").write_text(recipe)
    small = {"updates": 1, "tasks": 1, "samples": 4, "eval_episodes": 1, "out": tmp_path / "run"}
    scored = dict.fromkeys(["calibrate", "scored_by"], "stepwise")
    examples = perstep.judge(perstep.read(needs["examples"]), "stepwise", judge_model="m")
    perstep.write(examples, scored.setdefault("examples", str(tmp_path / "examples.jsonl")))
    perstep.train(env=GAME, model=model_folder, method=str(method), **small, **needs | scored)
    trained = perstep.read(tmp_path / "run")
    assert all(step.advantage is not None for episode in trained for step in episode.steps)
    for name in NAMES:
        assert_judged(name, trained)
        assert name in OBJECTING or any(judging.feedback_from(e, name) for e in trained), name
