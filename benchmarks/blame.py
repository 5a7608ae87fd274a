"""The rules on public logs: what they explain, their false alarms, and the root causes they hit.

    python benchmarks/blame.py DATA [--json]

DATA is a folder with `logs/tau-bench-airline`, `logs/tau2-bench` and
`step-labels/agentrx-tau-retail`, each holding the files that its project published.
"""

import argparse
import json
from pathlib import Path

import perstep
from perstep.api import judging
from perstep.judges.blame import blame


def objections(episodes, judge):
    """Count the failures and the successes on which a judge gives a negative score."""
    judged = judging.judge(episodes, [judge], {}).episodes
    marked = [e.success for e in judged if min(judging.scores(e, judge), default=0) < 0]
    return {"failures": marked.count(False), "successes": marked.count(True)}


def root_causes(folder):
    """Count the runs whose blamed step is that of AgentRx's root cause, or of any of its failures.

    AgentRx numbers messages from 1. A user's or tool's message belongs to the step before it.
    """
    log = folder / "tau_dataset_failed.json"
    runs, episodes = json.loads(log.read_text()), perstep.read(log)
    truths = json.loads((folder / "tau_ground_truth.json").read_text())
    by_task = {truth["trajectory_id"]: truth for truth in truths}
    counts = dict.fromkeys(["runs", "root_cause", "any_failure", "later", "earlier", "no_step"], 0)
    for answer in blame(episodes):
        run = runs[answer.index]
        truth = by_task[run["task_id"]]
        acted = [message["index"] for message in run["traj"] if message["role"] == "assistant"]
        steps = {
            failure["failure_id"]: sum(index <= failure["step_number"] for index in acted) - 1
            for failure in truth["failures"]
        }
        root = steps[truth["root_cause"]["failure_id"]]
        counts["runs"] += 1
        counts["any_failure"] += answer.step in steps.values()
        if answer.step is None:
            counts["no_step"] += 1
        else:
            late = answer.step - root
            counts["later" if late > 0 else "earlier" if late else "root_cause"] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    retail = args.data / "step-labels/agentrx-tau-retail"
    logs = [*sorted(args.data.glob("logs/tau*/*.json")), retail / "tau_dataset_failed.json"]
    results = {}
    for log in logs:
        episodes = perstep.read(log)
        wins = sum(bool(episode.success) for episode in episodes)
        results[log.stem] = {"all": {"failures": len(episodes) - wins, "successes": wins}} | {
            judge: objections(episodes, judge) for judge in judging.RULES
        }
    results["agentrx"] = {"blame": root_causes(retail)}
    if args.json:
        print(json.dumps(results, indent=2))
        return
    for name, rows in results.items():
        print(name)
        for row, counts in rows.items():
            print(f"  {row:10}", ", ".join(f"{key} {count}" for key, count in counts.items()))


if __name__ == "__main__":
    main()
