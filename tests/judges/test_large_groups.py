import importlib

import perstep
from perstep.judges.blame import blame
from perstep.judges.call_diff import departures

trials = importlib.import_module("perstep.judges.trials")


def ordering(outcome, *items):
    functions = [{"name": "add_item", "arguments": {"item": item}} for item in items]
    steps = [{"action": {"tool_calls": [{"function": function}]}} for function in functions]
    return perstep.Episode(task="t", steps=steps, outcome=outcome)


def test_a_failure_in_a_large_group_is_compared_with_the_few_nearest_successes(monkeypatch):
    compared = []
    monkeypatch.setattr(trials, "departures", lambda *a: compared.append(a) or departures(*a))
    won = [ordering(1, f"a{n % 30}", f"b{n % 30}", "c") for n in range(300)]
    lost = [ordering(0, f"a{n % 30}", f"b{n % 30}", "wrong") for n in range(300)]
    assert {(b.step, b.cause) for b in blame(won + lost)} == {(2, "wrong argument")}
    assert len(compared) <= 3 * len(lost)
