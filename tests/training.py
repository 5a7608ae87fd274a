"""One update of a recipe on a tiny model, with all that its learners were given."""

import inspect
from types import SimpleNamespace

import perstep
from perstep.core.episode import text_of
from perstep.formats.training_data import from_log
from perstep.pipeline.recipe_files import find
from perstep.trainer.learner import Learner
from perstep.trainer.run_folder import RunFolder


def trainer(model_folder, tmp_path, monkeypatch):
    """`train(method, ...)` gives its first `row` and `data`, and what each stage `learned`."""
    learned, learn = [], Learner.learn

    def spy(self, data, objectives):
        learned.append(data)
        return learn(self, data, objectives)

    monkeypatch.setattr(Learner, "learn", spy)

    def train(method, chat=None, log=None, **changes):
        out, start = tmp_path / f"{method}-{len(learned)}", len(learned)
        if chat:
            monkeypatch.setattr("perstep.models.loading._open_local", lambda *_: chat)
        if log:
            perstep.write(log, data := tmp_path / "log.jsonl")
            changes["data"] = data
        small = {"updates": 1, "tasks": 2, "eval_episodes": 2, "dtype": "float32"}
        summary = perstep.train(**{"model": model_folder} | small | changes, method=method, out=out)
        folder = RunFolder(out)
        made = {"row": folder.rows()[0], "data": recorded(folder)}
        return SimpleNamespace(**made, out=out, summary=summary, learned=learned[start:])

    return train


def settings_for(name, part):
    """The part's defaults, and in their place whatever a built-in recipe's settings say."""
    parameters = inspect.signature(part).parameters.values()
    own = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    given = {key: value for key, value in find(name).settings.items() if key in own}
    return {key: x for key, x in (own | given).items() if x is not inspect.Parameter.empty}


def recorded(folder, update=1):
    """The episodes, examples and pairs that a run wrote down for an update."""
    files = (folder.episodes(update), folder.examples(update))
    return from_log(line for file in files if file.exists() for line in perstep.read(file))


def shown(episodes):
    return "".join(text_of([*e.messages, *(s.context or [])]) for e in episodes for s in e.steps)


def texts_of(data):
    """Every episode of a batch: those that were played, the examples' and the pairs' sides."""
    return [*data.episodes, *(e.episode for e in data.examples), *sides_of(data.pairs)]


def sides_of(pairs):
    return [side for pair in pairs for side in (pair.chosen, pair.rejected)]


def weighted(example):
    """Each step of an example as its text and its weight."""
    steps = zip(example.episode.steps, example.step_weights, strict=True)
    return [(step.text, weight) for step, weight in steps]


def imitated_steps(examples):
    steps = (zip(e.episode.steps, e.step_weights, strict=True) for e in examples)
    return [step for each in steps for step, weight in each if weight]


def imitations(examples):
    return [step.text for step in imitated_steps(examples)]
