"""One log on show: keeping the index in step with its files, and saving ratings beside them."""

import os
import threading
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from perstep import api
from perstep.episode import Episode, valid_text
from perstep.errors import InputError, log
from perstep.formats import ratings
from perstep.formats.reading import stream_with_files
from perstep.formats.storage.sources import STDIN, listing
from perstep.viewer import runs
from perstep.viewer.index import Index, Place, Row
from perstep.viewer.settings import ViewSettings

MOST_CREDITED = 5000  # episodes in one group, all of which are in memory at once
BATCH = 500  # episodes that are credited in one call


class _Part(NamedTuple):
    """What is read in one go: a run's file, or a whole log, whose episodes may span files."""

    source: str
    update: int | None = None
    held_out: bool = False


class Log:
    """A file, folder, glob, run folder or pipe. One thread refreshes it while others rate it."""

    def __init__(self, number: int, source: str, settings: ViewSettings, index: Index) -> None:
        self.number, self.name = number, valid_text(str(STDIN) if source == "-" else source)
        self._source, self._settings, self._index = source, settings, index
        self.run = runs.at(Path(source).expanduser())
        self.phase: Literal["reading", "crediting", "ready"] = "reading"
        self.errors: dict[_Part | None, str] = {}  # None for one that belongs to no part
        self._stamps: dict[_Part, dict[Path, tuple[int, int]]] = {}
        self._paths: dict[str, Path] = {}
        self._rated: dict[str, list[ratings.Entry]] = {}
        self._storing = threading.RLock()

    def refresh(self) -> None:
        """Read what is new or has changed, and forget what is gone."""
        before, now = self._stamps, self._look()
        self._stamps = now
        changed = [part for part in before | now if before.get(part) != now.get(part)]
        for part in changed:
            for key in (part, None):
                self.errors.pop(key, None)
            counts = self._read(part) if part in now else Counter()
            for path in before.get(part, {}):
                self._index.cut(self.number, self._name(path), counts[path])
        with self._storing:
            needs_credit = changed and not self._index.totals(self.number)["logged"]
        if needs_credit:
            self.phase = "crediting"
            self._credit()
        self.phase = "ready"

    def holds(self, path: Path) -> bool:
        """Say whether this is a file of the log, or one that keeps its ratings."""
        files = [file for stamps in self._stamps.values() for file in stamps]
        files += [self.run.config, self.run.metrics, self.run.summary] if self.run else []
        return path.resolve() in map(Path.resolve, [*files, *map(ratings.sidecar, files)])

    def cannot_rate(self, row: Row) -> str | None:
        """Return why this episode's ratings could not be saved, or None if they can."""
        if not _is_file(path := self._paths[row["file"]]):
            return "Ratings are kept beside a file, and this log came through a pipe or is gone."
        beside = ratings.sidecar(path)
        if not os.access(beside if beside.exists() else beside.parent, os.W_OK):
            return valid_text(f"{beside} cannot be written: copy the log to a folder that can.")
        return None

    def rate(self, key: str, change: ratings.Rating, fingerprint: str) -> None:
        """Save a step's rating with the fields that `change` sets, and the others as they were.

        The episode must still be the one with the `fingerprint` that was shown.
        """
        with self._storing:
            row = self._index.row(key)
            if reason := self.cannot_rate(row):
                raise InputError(reason)
            episode = self._index.episode(row)
            if fingerprint not in ratings.fingerprints(episode)[change.step :]:
                raise InputError("This step is no longer in the log as it was shown.")
            skip = self._index.twins_before(row, fingerprint)
            before = filter(ratings.is_rating, reversed(episode.steps[change.step].feedback))
            said = dict(next(before, {})) | change.model_dump(exclude_unset=True)
            entry = ratings.Entry(**said, fingerprint=fingerprint, skip=skip)
            ratings.append(entry, self._paths[row["file"]])
            self._rated.setdefault(key, []).append(entry)
            self._store(Place.of(row), episode)
            if row["computed"]:
                self._index.credit(row, episode)

    def _look(self) -> dict[_Part, dict[Path, tuple[int, int]]]:
        """Return the files of each part, as they are now."""
        if self.run:
            listed = runs.episode_files(self.run)
            return {_Part(str(path), n, held): {path: _stamp(path)} for path, n, held in listed}
        files = listing(self._source, ratings.SUFFIX).files
        return {_Part(self._source): {path: _stamp(path) for path in files}}

    def _name(self, path: Path) -> str:
        """Return a file's name within the log, which is empty if it is the log."""
        root = Path(self._source).expanduser()
        name = "" if path in (root, STDIN) else str(path).removeprefix(f"{root}{os.sep}")
        return valid_text(name)

    def _read(self, part: _Part) -> Counter[Path]:
        """Index a part, and count each file's episodes. Those before a bad record stay on show."""
        counts = Counter[Path]()
        named = cache(self._name)
        try:
            for path, episode in stream_with_files(part.source, self._settings):
                self._paths[name := named(path)] = path
                place = Place(self.number, name, counts[path], part.update, part.held_out)
                self._store(place, episode)
                counts[path] += 1
        except InputError as error:
            self.errors[part] = valid_text(str(error))
        return counts

    def _credit(self) -> None:
        """Give the method's advantages to a log that has none, a few whole groups at a time."""
        rows: list[Row] = []
        for group in self._index.uncredited(self.number):
            if group["size"] > MOST_CREDITED:
                log.warning(
                    "A group of more than %d episodes gets no credit here: use `perstep credit`.",
                    MOST_CREDITED,
                )
                continue
            rows += self._index.scored(self.number, group["group"])
            if len(rows) >= BATCH:
                self._credit_rows(rows)
                rows = []
        if rows:
            self._credit_rows(rows)

    def _credit_rows(self, rows: list[Row]) -> None:
        episodes = [self._index.episode(row) for row in rows]
        credited = api.assign_credit(episodes, self._settings.method)
        if [len(e.steps) for e in credited] != [len(e.steps) for e in episodes]:
            raise InputError(
                f"the method {self._settings.method} drops or splits episodes: "
                "view the output of `perstep credit`"
            )
        for row, episode, given in zip(rows, episodes, credited, strict=True):
            for step, other in zip(episode.steps, given.steps, strict=True):
                step.advantage = other.advantage
            with self._storing:
                self._index.credit(row, self._with_ratings(row["key"], episode))

    def _store(self, place: Place, episode: Episode) -> None:
        with self._storing:
            self._index.put(place, self._with_ratings(place.key, episode))

    def _with_ratings(self, key: str, episode: Episode) -> Episode:
        """Add the ratings given on this page, which may be newer than the episode in hand."""
        for entry in self._rated.get(key, ()):
            if entry.fingerprint in ratings.fingerprints(episode):
                entry.apply(episode)
        return episode


def _is_file(path: Path) -> bool:
    """Tell a file from a stream, which may itself be a file under one of the system's names."""
    is_stream = path is STDIN or str(path).startswith(("/dev/stdin", "/dev/fd/", "/proc/"))
    return not is_stream and path.is_file()


def _stamp(path: Path) -> tuple[int, int]:
    """Return what changes when a file does. A pipe is read once, so its stamp never changes."""
    return ((stat := path.stat()).st_mtime_ns, stat.st_size) if _is_file(path) else (0, 0)
