"""StepCoder on programs: the head start within a reply, and the mask of what never ran."""

import json
from functools import partial

import pytest

import perstep
from perstep.core.episode import Tokens
from perstep.core.settings import ModelSettings
from perstep.engine.core import Engine
from perstep.methods.stepcoder import GIVEN, executed_only, head_start
from perstep.rollout.plan import Plan
from perstep.rollout.tasks import Row, Tasks
from perstep.trainer.run_folder import RunFolder

from helpers import scripted
from players import rollouts_in
from sandboxes import needs_bubblewrap
from searching import Writer

LINES = [
    "def sign(x):\n",
    "    if x > 0:\n        return 1\n",
    "    if x < 0:\n        return -1\n",
]
PROGRAM = "".join(LINES) + "    return 0"
FENCE = "```python\n"


def test_a_program_is_given_up_to_an_ever_earlier_conditional():
    solved = scripted(("Write sign.", {}), ("Passed.", 1.0, True, False, {}))
    writer, memory = Writer(lambda *_: "..."), {}
    supply, rollouts = (
        Tasks(0, [Row("t", {"code": PROGRAM})]),
        rollouts_in(solved, writer, samples=2),
    )
    for update in range(1, 5):
        stages = [partial(head_start, levels=3)]
        Plan(update, supply.training(update, 1), rollouts, supply, stages, memory=memory).play()
    openings = [prompt.opening for prompt in writer.prompts[::2]]
    assert openings == [FENCE + LINES[0] + LINES[1], FENCE + LINES[0], "", ""]


@pytest.mark.parametrize(("given", "thought"), [("", ""), (FENCE + LINES[0], ""), ("", "Hm. ")])
def test_only_the_tokens_of_lines_that_never_ran_lose_their_advantage(model_folder, given, thought):
    engine, reply = Engine.load(ModelSettings(model=model_folder)), f"{FENCE}{PROGRAM}\n```"
    unrun = "        return -1\n"
    start = reply.index(unrun)
    pieces = [thought + reply[len(given) : start], unrun, reply[start + len(unrun) :]]
    ids = [engine.tokenizer.encode(piece, add_special_tokens=False) for piece in pieces]
    spans = [(1, (len(FENCE), start)), (0, (start, start + len(unrun)))]
    step = perstep.Step(
        action=reply,
        advantage=0.5,
        tokens=Tokens(context=[0], action=[token for piece in ids for token in piece]),
        feedback=[{"source": "coverage", "score": ran, "span": span} for ran, span in spans],
        meta={GIVEN: len(given)},
    )
    [masked], counts = executed_only([perstep.Episode(steps=[step])], engine)
    expected = [x for x, piece in zip([0.5, 0.0, 0.5], ids, strict=True) for _ in piece]
    assert (masked.steps[0].tokens.advantages, step.tokens.advantages) == (expected, None)
    assert counts == {"masked_tokens": len(ids[1])}


@needs_bubblewrap
def test_the_recipe_goes_on_from_a_programs_opening(model_folder, tmp_path):
    row = {"prompt": "Write sign.", "tests": ["assert sign(2) == 1"], "solution": PROGRAM}
    other = row | {"prompt": "Write it."}
    (data := tmp_path / "tasks.jsonl").write_text(f"{json.dumps(row)}\n{json.dumps(other)}")
    env = {"name": "code", "data": data}
    few = {"updates": 1, "tasks": 1, "samples": 2, "eval_episodes": 1, "max_tokens": 3}
    train = partial(perstep.train, model=model_folder, method="stepcoder", **few)
    with pytest.raises(perstep.InputError, match=r"env\.coverage=true"):
        train(env=env, out=tmp_path / "blind")
    run = RunFolder(train(env=env | {"coverage": True}, out=tmp_path / "run").out)
    for [step] in (episode.steps for episode in perstep.read(run.episodes(1))):
        assert step.text.startswith(FENCE + LINES[0] + LINES[1])
        assert len(step.tokens.action) <= 3
    assert "executed_only_masked_tokens" in run.rows()[0]
