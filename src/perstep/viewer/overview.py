"""A log in figures. They are counted in the background, so that the page never waits for them."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from pydantic_core import from_json

from perstep.evaluate.success import Result, evaluate_results
from perstep.viewer.facets import SCANS
from perstep.viewer.index import Index, Row

MOST_LINES = 50  # in one table
MOST_TOOLS = 2  # named beside a cause

_CHUNK = 2000
_FACETS = "facets cross join rows using (n) where facets.key = ? and log = ?"
_COUNTS = """count(*) as episodes, count(nullif(result, 'unknown')) as judged,
    count(*) filter (where result = 'success') as successes"""


def of_episodes(index: Index, log: int) -> dict[str, Any]:
    """Return the figures that change only when the log's files do."""
    [sums] = index.ask(
        "select count(distinct task) as tasks, avg(steps) as steps, "
        "sum(errors > 0) as with_errors, avg(seconds) as seconds, "
        "sum(tokens) as tokens, sum(cost) as cost from rows not indexed where log = ?",
        log,
    )
    results = _results(index, log)
    models = _tally(index, log, "model")
    for model in models:
        own = index.numbers("facets where key = 'model' and value = ?", model["value"])
        model["evaluation"] = _evaluation(results[n] for n in own if n in results)
    scans = [from_json(scan["value"]) for scan in _tally(index, log, SCANS)]
    return sums | {
        "evaluation": _evaluation(results.values()),
        "models": models,
        "tools": _tally(index, log, "tool"),
        "scans": [
            {"name": name, "question": question, "answers": _tally(index, log, name)}
            for name, question in dict(scans).items()
        ],
        "hardest": index.ask(
            f"select value, {_COUNTS} from {_FACETS} group by value "
            "having judged > max(successes, 1) "
            "order by 1.0 * successes / judged, judged desc, task_order limit ?",
            *("task", log, MOST_LINES),
        ),
    }


def of_verdicts(index: Index, log: int) -> dict[str, Any]:
    """Return those that blame, credit and ratings change too.

    `scale` is the mean size of an episode's strongest credit.
    """
    [totals] = index.ask(
        f"select {_COUNTS}, count(*) filter (where result = 'unknown') as unjudged, "
        "avg(nullif(peak, 0)) filter (where basis != 'feedback') as scale, "
        "avg(nullif(peak, 0)) filter (where basis = 'feedback') as feedback_scale "
        "from rows not indexed where log = ?",
        log,
    )
    return totals | {"causes": _causes(index, log)}


def _causes(index: Index, log: int) -> list[dict[str, Any]]:
    """Count each cause among the failures, and apart from that among episodes with no verdict."""
    tools: dict[tuple[str, str], Counter[str | None]] = {}
    guesses = Counter[tuple[str, str]]()
    for found in index.ask(
        "select result, cause, blamed_tool, count(*) as episodes, "
        "count(*) filter (where confidence = 'guess') as guesses from rows not indexed "
        "where log = ? and cause not null group by result, cause, blamed_tool",
        log,
    ):
        kind = found["result"], found["cause"]
        tools.setdefault(kind, Counter())[found["blamed_tool"]] = found["episodes"]
        guesses[kind] += found["guesses"]
    commonest = sorted(tools, key=lambda kind: -tools[kind].total())[: 2 * MOST_LINES]
    return [
        {
            "result": result,
            "value": cause,
            "episodes": tools[result, cause].total(),
            "guesses": guesses[result, cause],
            "tools": [pair for pair in tools[result, cause].most_common() if pair[0]][:MOST_TOOLS],
        }
        for result, cause in commonest
    ]


def _tally(index: Index, log: int, key: str) -> list[Row]:
    return index.ask(
        f"select value, {_COUNTS} from {_FACETS} group by value "
        "order by episodes desc, value limit ?",
        *(key, log, MOST_LINES),
    )


def _results(index: Index, log: int) -> dict[int, Result]:
    """Read them a chunk at a time, which keeps neither the index busy nor much in memory."""
    numbers, found = index.numbers("rows where log = ? order by n", log), {}
    for start in range(0, len(numbers), _CHUNK):
        chunk = numbers[start : start + _CHUNK]
        for row in index.ask(
            "select n, trial_of, measured from rows not indexed join lines using (n) "
            "where n between ? and ? and log = ? and measured not null",
            *(chunk[0], chunk[-1], log),
        ):
            found[row["n"]] = _result(row["trial_of"], row["measured"])
    return found


@lru_cache(_CHUNK)
def _result(task: str, measured: bytes) -> Result:
    """Trials that ended alike share one."""
    return Result(task, *from_json(measured))


def _evaluation(results: Iterable[Result]) -> dict[str, Any]:
    return evaluate_results(list(results)).model_dump()
