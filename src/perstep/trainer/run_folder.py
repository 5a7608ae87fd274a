"""The run folder. The checkpoint is its one truth: whatever is newer is redone on resuming."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, Field

from perstep.core.errors import InputError
from perstep.core.files import json_lines, replacing, write_lines
from perstep.core.outputs import FOLDER_LOCK
from perstep.core.settings import READOUT
from perstep.evaluate.success import Evaluation
from perstep.models.ledger import LEDGER


class Figure(BaseModel):
    """A held-out result between 0 and 1, its 95% interval, and how many things it is over."""

    value: float
    interval: tuple[float, float]
    count: int

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.interval[0]:.2f} to {self.interval[1]:.2f})"


class Fit(Evaluation):
    """How well a model fits held-out tasks. `interval` is that of the first figure."""

    success: None = None
    loss: float | None
    figures: dict[str, Figure]

    @property
    def headline(self) -> float | None:
        """The first figure, by which the best model is chosen."""
        return next((figure.value for figure in self.figures.values()), None)

    def beats(self, other: Evaluation) -> bool:
        """Compare by the first figure, and then by the loss."""
        return self._rank > other._rank if isinstance(other, Fit) else super().beats(other)

    @property
    def _rank(self) -> tuple[float, float]:
        return self.headline or 0.0, -(self.loss or 0.0)

    def __str__(self) -> str:
        told = [f"{in_words(name)} {figure}" for name, figure in self.figures.items()]
        return ", ".join(told[:1] + ([] if self.loss is None else [f"loss {self.loss:.3g}"]))


def in_words(key: str) -> str:
    return key.replace("_auc", " AUC").replace("_", " ")


Result: TypeAlias = Annotated[Fit | Evaluation, Field(union_mode="left_to_right")]


class Summary(BaseModel):
    """Held-out results: of the starting model, of the latest one, and of the best one."""

    format: int = 1
    out: Path
    updates: int
    before: Result
    after: Result
    best: Result
    best_update: int
    collapsed: bool = False  # the latest is clearly worse than the best, which is handed over
    failure: str | None = None  # why a finished run has learned nothing
    seconds: float
    tasks: str | None = None  # a fingerprint of the task file, or of the log
    weights: dict[str, str] = Field(default_factory=dict)  # fingerprints of the models it rests on
    memory: str = Field(default="{}", repr=False)  # what the stages remember, as JSON


@dataclass(frozen=True)
class RunFolder:
    """Where each thing of a run is kept."""

    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def curve(self) -> Path:
        return self.path / "curve.png"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoints" / "latest.safetensors"

    @property
    def best(self) -> Path:
        return self.path / "checkpoints" / "best"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def results(self) -> list[Path]:
        """The folders of the model that the run measures: the policy's, or a reward model's."""
        policy = [folder for folder in (self.adapter, self.model) if folder.is_dir()]
        return policy or [readout.parent for readout in sorted(self.path.glob(f"*/{READOUT}"))[:1]]

    def writes_text(self, folder: Path) -> bool:
        """Say whether one of the `results` is a language model."""
        return folder in (self.adapter, self.model) and (folder / "tokenizer_config.json").is_file()

    def trained(self, name: str) -> Path:
        """Return where a model other than the policy is exported."""
        return self.path / name

    def episodes(self, update: int) -> Path:
        return self.path / "episodes" / f"{update:06}.jsonl"

    def examples(self, update: int) -> Path:
        return self.path / "examples" / f"{update:06}.jsonl"

    def held_out(self, update: int) -> Path:
        return self.path / "held-out" / f"{update:06}.jsonl"

    def require_free(self) -> None:
        """Refuse a path that holds anything, but for what a run leaves before its first write."""
        if not self.path.exists():
            return
        if self.config.exists():
            raise InputError(
                f"{self.path} already exists and holds a run, which is never overwritten: "
                "continue it with --resume, or choose another --out"
            )
        ours = {FOLDER_LOCK, LEDGER, ".lock", f".{self.config.name}.new"}
        if not self.path.is_dir() or {entry.name for entry in self.path.iterdir()} - ours:
            raise InputError(f"{self.path} already exists and is not empty: choose another --out")

    def keep_checkpoint(self, update: int, most: int) -> None:
        """Name the latest checkpoint by its update too, and remove all but the `most` newest."""
        named = self.checkpoint.with_stem(f"{update:06}")
        earlier = sorted(self.checkpoint.parent.glob(f"{'[0-9]' * 6}.safetensors"), reverse=True)
        for path in set(earlier) - set([p for p in earlier if p < named][: most - 1]):
            path.unlink()
        if most > 1:
            try:
                named.hardlink_to(self.checkpoint)
            except OSError:  # not every file system has links
                with replacing(named) as draft:
                    shutil.copyfile(self.checkpoint, draft)

    def append(self, row: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(f"{json.dumps(row)}\n")
            file.flush()
            os.fsync(file.fileno())

    def rows(self) -> list[dict[str, Any]]:
        return [row for _, row in json_lines(self.metrics)]

    def rewind(self, update: int) -> None:
        """Drop the records of the updates after this one."""
        kept = (
            self.metrics.read_text("utf-8").splitlines()[:update] if self.metrics.exists() else []
        )
        write_lines(self.metrics, kept)
        for last in (self.episodes(update), self.examples(update), self.held_out(update)):
            for path in last.parent.glob("[0-9]*.jsonl"):
                if path.stem.isdigit() and int(path.stem) > update:
                    path.unlink()
