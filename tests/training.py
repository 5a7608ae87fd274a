"""One update of a recipe on a tiny model, with all that its learners were given."""

from types import SimpleNamespace

from perstep.transforms.lessons import is_lesson, weight_of

import perstep
from perstep.core.episode import text_of
from perstep.trainer.learner import Learner
from perstep.trainer.run_folder import RunFolder


def trainer(model_folder, tmp_path, monkeypatch):
    """`train(method, ...)` gives its first `row`, its `batch`, and what each stage `learned`."""
    learned, learn = [], Learner.learn

    def spy(self, episodes, objectives):
        learned.append(episodes)
        return learn(self, episodes, objectives)

    monkeypatch.setattr(Learner, "learn", spy)
    monkeypatch.setattr("perstep.trainer.report.plot", lambda *_: None)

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
        made = {"row": folder.rows()[0], "batch": perstep.read(folder.episodes(1))}
        return SimpleNamespace(**made, out=out, summary=summary, learned=learned[start:])

    return train


def shown(episodes):
    return "".join(text_of([*e.messages, *(s.context or [])]) for e in episodes for s in e.steps)


def lessons(episodes, by=None):
    return [e for e in episodes if is_lesson(e) and by in (None, e.meta["lesson"])]


def imitations(episodes):
    return [step.text for episode in episodes for step in episode.steps if weight_of(step)]
