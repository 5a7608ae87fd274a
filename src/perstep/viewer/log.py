"""One log on show: keeping the index in step with its files, and saving ratings beside them."""

import os
import threading
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from perstep import api
from perstep.core.decoding import STDIN
from perstep.core.episode import Episode, valid_text
from perstep.core.errors import InputError, log
from perstep.formats import ratings
from perstep.formats.reading import stream_with_files
from perstep.formats.storage.sources import listing
from perstep.viewer import runs
from perstep.viewer.changes import Change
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
        self._tails: dict[Path, ratings.Tail] = {}
        self._rating_stamps: dict[Path, tuple[int, int]] = {}
        self._rated: dict[str, list[ratings.Entry]] = {}  # by file, since its reading began
        self._storing = threading.RLock()

    def refresh(self) -> None:
        """Read what is new or has changed, and forget what is gone."""
        before, now = self._stamps, self._look()
        self._stamps = now
        outdated = {part for part in now for path in now[part] if not self._follow_ratings(path)}
        changed = [p for p in before | now if before.get(p) != now.get(p) or p in outdated]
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

    def files(self) -> list[Path]:
        """Return the files of the log, and those that keep its ratings."""
        files = [file for stamps in self._stamps.values() for file in stamps]
        files += [self.run.config, self.run.metrics, self.run.summary] if self.run else []
        named = [Path("/dev/stdin") if file is STDIN else file for file in files]
        return [*named, *map(ratings.sidecar, files)]

    def cannot_rate(self, row: Row) -> str | None:
        """Return why this episode's ratings could not be saved, or None if they can."""
        if not _is_file(path := self._paths[row["file"]]):
            return "Ratings are kept beside a file, and this log came through a pipe or is gone."
        beside = ratings.sidecar(path)
        if not os.access(beside if beside.exists() else beside.parent, os.W_OK):
            return valid_text(f"{beside} cannot be written: copy the log to a folder that can.")
        return None

    def rate(self, key: str, change: Change, fingerprint: str) -> None:
        """Merge a change into a step's latest rating, whichever server saved that.

        The episode must still be the one with the `fingerprint` that was shown.
        """
        row, _ = self._as_shown(key, change.step, fingerprint)
        if reason := self.cannot_rate(row):
            raise InputError(reason)
        with ratings.locked(path := self._paths[row["file"]]), self._storing:
            self._take_ratings(path)
            row, episode = self._as_shown(key, change.step, fingerprint)
            if rating := change.merged(episode.steps[change.step]):
                skip = self._index.twins_before(Place.of(row), fingerprint)
                entry = ratings.Entry(**dict(rating), fingerprint=fingerprint, skip=skip)
                ratings.append(entry, path)
                self._take_ratings(path)

    def _as_shown(self, key: str, step: int, fingerprint: str) -> tuple[Row, Episode]:
        episode = self._index.episode(row := self._index.row(key))
        if fingerprint not in ratings.fingerprints(episode)[step:]:
            raise InputError("This step is no longer in the log as it was shown.")
        return row, episode

    def _follow_ratings(self, path: Path) -> bool:
        """Take in a file's new ratings. Say whether that is enough, or it must be read again."""
        if self._rating_stamps.get(path) == (stamp := _stamp(ratings.sidecar(path))):
            return True
        self._rating_stamps[path] = stamp
        with self._storing:
            try:
                self._take_ratings(path)
            except InputError:  # which the reading meets too, and reports
                self._tails[path].is_rewritten = True
                return False
            is_enough = not self._tails[path].is_rewritten
            self._tails[path].is_rewritten = False
            return is_enough

    def _take_ratings(self, path: Path) -> None:
        """Put on their steps the ratings that anyone has saved since the last call."""
        name = self._name(path)
        for entry in self._tails.setdefault(path, ratings.Tail(path)).read():
            self._rated.setdefault(name, []).append(entry)
            row = self._index.rated_by(entry, self.number, name)
            if row and entry.step < row["steps"]:
                entry.apply(episode := self._index.episode(row))
                self._index.replace(row, episode)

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
        with self._storing:
            for path in self._stamps[part]:
                self._rated.pop(named(path), None)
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
                self._index.credit(row, self._with_ratings(Place.of(row), episode))

    def _store(self, place: Place, episode: Episode) -> None:
        with self._storing:
            self._index.put(place, self._with_ratings(place, episode))

    def _with_ratings(self, place: Place, episode: Episode) -> Episode:
        """Add the latest ratings, which may be newer than the episode in hand."""
        entries = self._rated.get(place.file, [])
        marks = ratings.fingerprints(episode) if entries else []
        for entry in entries:
            is_alike = entry.fingerprint in marks[entry.step :]
            if is_alike and entry.skip == self._index.twins_before(place, entry.fingerprint):
                entry.apply(episode)
        return episode


def _is_file(path: Path) -> bool:
    """Tell a file from a stream, which may itself be a file under one of the system's names."""
    is_stream = path is STDIN or str(path).startswith(("/dev/stdin", "/dev/fd/", "/proc/"))
    return not is_stream and os.path.isfile(path)  # noqa: PTH113 (never raises)


def _stamp(path: Path) -> tuple[int, int]:
    """Return what changes when a file does. A pipe is read once, so its stamp never changes."""
    return ((stat := path.stat()).st_mtime_ns, stat.st_size) if _is_file(path) else (0, 0)
