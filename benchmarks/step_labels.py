"""Judges against people's step labels, on held-out tasks.

    python benchmarks/step_labels.py [DATA] [--json] [--quick | --full]

DATA is a folder with `agentprocessbench-hotpotqa`, `big-bench-mistake` and `processbench`, each
holding the files that its project published. A hash of its question puts each task in training
(50%), validation (20%) or test (30%). Steps after a labelled first error are not counted.
"""

import argparse
import hashlib
import json
import logging
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
from sklearn.ensemble import RandomForestClassifier

import perstep
from perstep.audit.labels import without_labels
from perstep.core.episode import text_of
from perstep.core.steps import signal
from perstep.evaluate import bootstrap
from perstep.evaluate.labels import auc

SETS = ("agentprocessbench-hotpotqa", "big-bench-mistake", "processbench")
SMALL, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
SUBSAMPLE = {"validation": 16, "test": 48}  # episodes of each set that a language model reads

TRIVIAL = {
    "position": lambda episode, i: -i,
    "relative position": lambda episode, i: -(i + 1) / len(episode.steps),
    "steps left": lambda episode, i: len(episode.steps) - i,
    "length": lambda episode, i: -len(episode.steps[i].text),
    "outcome": lambda episode, i: episode.outcome,
}
WITH_MODELS = {
    "stepwise, 135M": ("stepwise", {"model": SMALL}),
    "confidence, 135M": ("confidence", {"model": SMALL}),
    "stepwise, 360M": ("stepwise", {"model": LARGER}),
}


def digest(text):
    return hashlib.sha256(text.encode()).digest()


def parts(episodes):
    """Split the episodes, less any label after a first error. Each part is in a fixed shuffle."""
    split = {"training": [], "validation": [], "test": []}
    for episode in sorted(episodes, key=lambda e: digest(e.id)):
        for step in episode.steps[reach(episode) :]:
            step.feedback = []
        tenth = digest(text_of(episode.messages))[0] % 10
        split["training" if tenth < 5 else "validation" if tenth < 7 else "test"].append(episode)
    return split


def reach(episode):
    """Count the steps up to and including the first error."""
    wrong = (n for n, step in enumerate(episode.steps, 1) if (signal(step, "label") or 0) < 0)
    return next(wrong, len(episode.steps))


def counted(episodes):
    """Return the place and the truth of each step that is labelled good or bad."""
    labels = (
        (n, i, signal(step, "label"))
        for n, episode in enumerate(episodes)
        for i, step in enumerate(episode.steps)
    )
    return [(n, i, label > 0) for n, i, label in labels if label]


def scores_of(episodes, judge, **settings):
    """Run a judge that sees no label. Silence is no objection, and so is a lost verdict."""
    judged = perstep.judge(without_labels(episodes, ["label"]), judge, **settings)
    return [[signal(step, judge) or 0.0 for step in episode.steps] for episode in judged]


def trivial_table(episodes):
    rows = counted(episodes)
    return np.array([[read(episodes[n], i) for read in TRIVIAL.values()] for n, i, _ in rows])


def measured(episodes, scores, sees_outcome):
    """Return the AUC of a score for each counted step, and its lead over the best baseline.

    Each baseline counts in its better direction. The outcome is one only if the judge sees it.
    """
    rows, scores = counted(episodes), np.asarray(scores, dtype=float)
    good = np.array([truth for *_, truth in rows])
    tasks, task = np.unique([episodes[n].task for n, *_ in rows], return_inverse=True)
    names = [name for name in TRIVIAL if sees_outcome or name != "outcome"]
    judge, others = auc(scores, good), [auc(c, good) for c in trivial_table(episodes).T]

    def figures(drawn):
        weights = np.bincount(drawn, minlength=len(tasks))[task].astype(float)
        baselines = [0.5 + abs(other(weights) - 0.5) for other in others[: len(names)]]
        return judge(weights), max(baselines), names[np.argmax(baselines)]

    value, baseline, name = figures(np.arange(len(tasks)))
    return {
        "auc": value,
        "interval": bootstrap.interval(lambda d: figures(d)[0], len(tasks), draws=500),
        "baseline": name,
        "baseline_auc": baseline,
        "lead": value - baseline,
        "lead_interval": bootstrap.interval(
            lambda d: np.subtract(*figures(d)[:2]), len(tasks), draws=500
        ),
        "steps": len(rows),
        "bad_steps": int((~good).sum()),
    }


def judges_on(split, part, examples, with_models):
    """Yield each judge's name and results on one part of a set."""
    episodes = split[part]

    def of(scores, sees_outcome=False, among=episodes):
        return measured(among, [scores[n][i] for n, i, _ in counted(among)], sees_outcome)

    yield "loops", of(scores_of(episodes, "loops"))
    yield "formal", of([[signal(step, "formal") or 0.0 for step in e.steps] for e in episodes])
    fitted = {"examples": examples, "inputs": "formal"}
    yield "forest", of(scores_of(episodes, "forest", **fitted), sees_outcome=True)
    unknown = [episode.model_copy(update={"outcome": None}) for episode in episodes]
    yield "forest, without the outcome", of(scores_of(unknown, "forest", **fitted))
    yield "forest, past steps only", of(scores_of(episodes, "forest", in_hindsight=False, **fitted))
    few = episodes[: SUBSAMPLE[part]]
    # These judges see nothing after the step that they score, so the rest need not be read.
    short = [e.model_copy(update={"steps": e.steps[: reach(e)]}) for e in few]
    for name, (judge, settings) in with_models.items():
        print(f"  {name}", file=sys.stderr)
        yield name, of(scores_of(short, judge, **settings), among=few)


def trivial_together(split):
    """Return the results of a forest over the baselines alone, which reads no text."""
    trees = RandomForestClassifier(200, min_samples_leaf=5, random_state=0)
    trees.fit(trivial_table(split["training"]), [y for *_, y in counted(split["training"])])
    chances = trees.predict_proba(trivial_table(split["test"]))[:, 1]
    return measured(split["test"], chances, sees_outcome=True)


def model_judges(name, which):
    """The larger model is slow, and so is either on the first set's long search results."""
    fast = {k: v for k, v in WITH_MODELS.items() if v[1]["model"] == SMALL and name != SETS[0]}
    return {"none": {}, "fast": fast, "all": WITH_MODELS}[which]


def measure(data, which):
    results, together = {"validation": {}, "test": {}}, {}
    for name in SETS:
        split = parts(perstep.judge(perstep.read(data / name), "formal"))
        together[name] = trivial_together(split)
        with tempfile.TemporaryDirectory() as folder:
            perstep.write(split["training"], examples := Path(folder, "training.jsonl"))
            for part, by_judge in results.items():
                print(f"{name}, {part}", file=sys.stderr)
                for judge, found in judges_on(split, part, examples, model_judges(name, which)):
                    by_judge.setdefault(judge, {})[name] = found
    best = max(results["validation"], key=lambda judge: lead(results["validation"][judge]))
    return {
        "auc_over_baseline": lead(results["test"][best]),
        "auc_over_baselines_together": lead(results["test"][best]) - lead(together),
        "judge": best,
        "validation_leads": {judge: lead(sets) for judge, sets in results["validation"].items()},
        "test": results["test"] | {"(the baselines together)": together},
    }


def lead(sets):
    return fmean(found["lead"] for found in sets.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    beside = Path(__file__).resolve().parents[2] / "shared" / "data" / "step-labels"
    parser.add_argument("data", nargs="?", type=Path, default=beside)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--quick", action="store_true", help="leave out the language models")
    parser.add_argument("--full", action="store_true", help="run both models on every set")
    given = parser.parse_args()
    if missing := [name for name in SETS if not (given.data / name).is_dir()]:
        parser.error(f"{given.data} has no folder {missing[0]}")
    logging.basicConfig(format="warning: %(message)s")
    result = measure(given.data, "none" if given.quick else "all" if given.full else "fast")
    if given.json:
        print(json.dumps(result, indent=2))
        return
    for judge, sets in result["test"].items():
        print(f"{judge}: {lead(sets):+.3f} over the best baseline")
        for name, found in sets.items():
            low, high = found["interval"]
            against = f"{found['baseline']} {found['baseline_auc']:.2f}"
            print(f"  {name:28} {found['auc']:.2f} ({low:.2f} to {high:.2f})  {against}")
    print(f"Chosen on validation: {result['judge']}, {result['auc_over_baseline']:+.3f} on test")


if __name__ == "__main__":
    main()
