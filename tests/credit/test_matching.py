"""MatchTIR's rewards, and A³'s signatures."""

from functools import cache
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import perstep
from perstep.credit.signatures import distance, signature
from perstep.judges.measured.calls import earnings

from helpers import advantages


def calling(*made):
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in made]
    return {"action": {"role": "assistant", "tool_calls": calls}}


def rewards(steps, reference, **settings):
    log = [{"steps": steps, "outcome": 0, "reference": reference}]
    [got] = perstep.assign_credit(log, "matchtir", **settings)
    return [step.meta["shaped_reward"] for step in got.steps]


def test_calls_earn_their_similarity_once_and_the_answer_its_f1():
    actions = [{"name": "Find", "arguments": {"a": 1, "b": 2}}, {"name": "pay", "arguments": {}}]
    steps = [calling(("find", '{"a": 1, "c": 2}'), ("other", "{")), *[calling(("pay", "{}"))] * 2]
    got = rewards([*steps, {"action": "It is Paris."}], {"actions": actions, "answer": "paris"})
    assert got == pytest.approx([(1 + 1 / 3 + 1) / 4 / 2, 1, 0, 0.5])


def test_free_arguments_and_the_users_calls_are_left_out():
    free = {"name": "hand_over", "arguments": {"why": "x"}, "compare_args": []}
    actions = [free, {"name": "reboot", "requestor": "user"}]
    steps = [calling(("hand_over", {"why": "y"})), calling(("reboot", {}))]
    assert rewards(steps, {"actions": actions}) == [1, 0]
    assert rewards(steps, {"actions": []}) == [0, 0]


def test_an_episode_without_a_reference_is_left_out_and_a_bad_one_refused():
    log = [{"task": "t", "outcome": 1, "steps": [{}], "reference": r} for r in ([], None)]
    assert advantages(log, "matchtir") == [[0], [None]]
    with pytest.raises(perstep.InputError, match="each reference action"):
        rewards([{}], {"actions": ["pay"]})


def test_the_authors_greedy_choice_can_miss_the_best_assignment():
    table = np.array([[0.9, 0.8], [0.7, 0.0]])
    assert earnings(table, "greedy").tolist() == [0.9, 0]
    assert earnings(table, "optimal").tolist() == [0.8, 0.7]


def test_the_optimal_assignment_is_the_best_of_all():
    for table in np.random.default_rng(0).random((20, 4, 3)):
        best = max(table[list(rows), range(3)].sum() for rows in permutations(range(4), 3))
        assert earnings(table, "optimal").sum() == pytest.approx(best)


def test_sinkhorn_against_the_closed_form_for_two_calls():
    table = np.array([[0.6, 0.5], [0.3, 0.4]])
    straight = 0.5 / (1 + np.exp(-(0.6 + 0.4 - 0.5 - 0.3) / 0.1 / 2))
    plan = np.array([[straight, 0.5 - straight], [0.5 - straight, straight]])
    assert earnings(table, "sinkhorn") == pytest.approx((plan * table).sum(axis=1))


@given(st.text("abc", max_size=12), st.text("abc", max_size=12))
def test_the_distance_is_levenshteins(a, b):
    @cache
    def edits(i, j):
        if not i or not j:
            return i + j
        changed = edits(i - 1, j - 1) + (a[i - 1] != b[j - 1])
        return min(edits(i - 1, j) + 1, edits(i, j - 1) + 1, changed)

    assert distance(a, b) == edits(len(a), len(b)) / max(len(a), len(b), 1)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({"action": "cd a && ls 'My Dir'|wc"}, "K:list,V:cd,W:a,K:pipeline,V:ls,W:my dir,V:wc"),
        ({"action": r"find -exec rm \; | wc"}, r"K:pipeline,V:find,W:-exec,W:rm,W:\;,V:wc"),
        ({"action": "diff <(ls) <(pwd)"}, "K:list,V:diff,V:ls,V:pwd"),
        ({"action": "echo 'open"}, "V:echo,W:'open"),
        ({"action": "if true; then ls; fi"}, "K:list,K:if,V:true,V:ls"),
        (calling(("bash", '{"command": "ls > out"}')), "V:ls,K:redirect,W:out"),
        (calling(("edit", {"path": "a.py", "command": "view"})), "V:edit,W:view,W:a.py"),
    ],
)
def test_signatures(step, expected):
    assert ",".join(signature(perstep.Step(**step))) == expected


def test_a3_can_read_each_steps_own_residual():
    scripts = [("ls", "make"), ("ls", "rm x"), ("pwd", "make"), ("pwd", "rm x")]
    log = [
        {"task": "t", "outcome": outcome, "steps": [{"action": command} for command in script]}
        for script, outcome in zip(scripts, (1, 0, 1, 0), strict=True)
    ]
    settings = {"scopes": [1], "w_tree": 0, "bound": 100}
    first, second = advantages(log, "a3", **settings)[0]
    assert first == second
    first, second = advantages(log, "a3", residual="step", **settings)[0]
    assert first > second  # its outcome is a surprise among the `ls`, and none among the `make`
