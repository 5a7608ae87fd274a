"""LogicTrack's score, its backtracking, and the traces that it leaves."""

import json
import re

import pytest

import perstep
from perstep.judges.llm.autoformal import autoformal
from perstep.methods.logictrack import TRACE, backtracking, soundness, traces
from perstep.trainer.run_folder import RunFolder

from scripted_judge import Scripted, actions
from searching import Writer, replied

pytest.importorskip("z3")


def logician(prompt, seed):
    """The task gives x = 2. A step such as "If x is 3, x + 1 = 4." states its own premise."""
    stated = re.search(r"x is (\d), x \+ 1 = (\d)", actions(prompt)[-1][1])
    if not stated:
        return "<smt></smt>"
    if '"grounded"' in prompt:
        return json.dumps({"reason": "The task has another x.", "grounded": stated[1] == "2"})
    given = f"(declare-const x Int)(assert (= x {stated[1]}))"
    return f"<smt>{given}(assert (= (+ x 1) {stated[2]}))</smt>"


def searched(*said, **settings):
    writer, judges = Writer(list(said)), {"autoformal": autoformal, "soundness": soundness}
    step, nodes = replied(backtracking, writer, judges, chat=Scripted(logician), **settings)
    scores = [f.score for n in nodes for f in n.steps[-1].feedback if f.source == "soundness"]
    return step, scores, writer


INVENTED, FALSE, BOTH, SOUND = (
    f"If x is {x}, x + 1 = {y}.\n\nSo" for x, y in [(3, 4), (2, 4), (3, 5), (2, 3)]
)


def test_a_step_must_be_both_grounded_and_proved_and_the_writer_is_told_which_it_was_not():
    step, scores, writer = searched(INVENTED, FALSE, SOUND, "It is 3.")
    assert (step.text, scores) == ("If x is 2, x + 1 = 3.\n\nIt is 3.", [0.5, 0.5, 1])
    told = [perstep.text_of(prompt.messages) for prompt in writer.prompts]
    assert "The task has another x." in told[1]
    assert "This does not follow." in told[2]
    assert step.meta[TRACE] == (
        f"If x is 3, x + 1 = 4.\n<backtrack>\nIf x is 2, x + 1 = 4.\n<backtrack>\n{step.text}"
    )


def test_after_its_rewrites_it_settles_for_the_best_and_leaves_no_trace():
    step, scores, _ = searched(BOTH, FALSE, INVENTED, "It is 4.")
    assert (step.text, scores) == ("If x is 2, x + 1 = 4.\n\nIt is 4.", [0, 0.5, 0.5])
    assert TRACE not in step.meta


def test_a_good_enough_step_is_rejected_while_the_mean_is_low():
    step, _, _ = searched(BOTH, BOTH, FALSE, SOUND, "Done.", backtracks=1, threshold=0.5)
    assert step.text == "If x is 3, x + 1 = 5.\n\nIf x is 2, x + 1 = 3.\n\nDone."


def test_only_the_traces_of_successes_are_imitated():
    step, _, _ = searched(FALSE, SOUND, "It is 3.")
    [example] = traces([perstep.Episode(steps=[step], outcome=x) for x in (0, 1)]).examples
    assert [taught.text for taught in example.episode.steps] == [step.meta[TRACE]]


def test_a_recipe_learns_from_the_traces_in_a_log(model_folder, tmp_path):
    stages = (
        '{ transform = "perstep.methods.logictrack:traces" }, '
        '{ learn = "policy", objectives = { likelihood = 1.0 } }'
    )
    (recipe := tmp_path / "traces.toml").write_text(f'summary = "Traces."\nstages = [{stages}]')
    step, _, _ = searched(FALSE, SOUND, "It is 3.")
    asked = [{"role": "user", "content": "Add 1."}]
    log = [perstep.Episode(task=n, messages=asked, steps=[step], outcome=1) for n in range(4)]
    perstep.write(log, data := tmp_path / "log.jsonl")
    run = perstep.train(
        data=data, model=model_folder, method=str(recipe), out=tmp_path / "r", updates=1
    )
    [row] = RunFolder(run.out).rows()
    assert row["grad_norm"] > 0
