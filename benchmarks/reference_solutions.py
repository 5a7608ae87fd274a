"""How many of a data set's own solutions pass in the `code` environment.

python benchmarks/reference_solutions.py HumanEval.jsonl.gz
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from perstep.core.console import progress
from perstep.envs.code import Code
from perstep.rollout.data import read_rows


def failure(task):
    env = Code(public=1000)
    _, start = env.reset(seed=0, options={"task": task})
    report, *_, info = env.step(start["reference"] or "")
    return None if info["outcome"] else report


def main(source):
    tasks = [row.data for row in read_rows(source)]
    Code().preflight(tasks)
    passed = 0
    with ThreadPoolExecutor(64) as pool, progress("Testing", len(tasks)) as advance:
        for number, report in enumerate(pool.map(failure, tasks), 1):
            passed += report is None
            if report:
                print(f"task {number}: {report}\n")
            advance()
    print(f"{passed} of {len(tasks)} pass")


if __name__ == "__main__":
    main(sys.argv[1])
