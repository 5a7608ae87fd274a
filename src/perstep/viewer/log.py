"""One log on show: keeping the index in step with its files, and saving ratings beside them."""

import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from perstep import api
from perstep.episode import Episode, valid_text
from perstep.errors import InputError, log
from perstep.formats import ratings
from perstep.formats.reading import stream
from perstep.formats.sources import STDIN, listing
from perstep.learn.folder import RunFolder
from perstep.viewer import runs
from perstep.viewer.index import Index, Place, Row
from perstep.viewer.settings import ViewSettings

MOST_CREDITED = 5000  # episodes in one group, all of which are in memory at once
BATCH = 500  # episodes that are credited in one call


class Log:
    """A file, folder, glob, run folder or pipe. One thread refreshes it while others rate it."""

    WHOLE = "/"  # the key in `errors` of one that belongs to no single file

    def __init__(self, number: int, source: str, settings: ViewSettings, index: Index) -> None:
        self.number, self.source, self.name = (
            number,
            source,
            valid_text(str(STDIN) if source == "-" else source),
        )
        self._settings, self._index = settings, index
        folder = RunFolder(Path(source).expanduser())
        # A run has no episodes at its very start, and other folders have a config.toml too.
        marks = (folder.path / ".lock", folder.metrics, folder.held_out(0), folder.episodes(1))
        self.run = folder if folder.config.is_file() and any(map(Path.exists, marks)) else None
        self.phase: Literal["reading", "crediting", "ready"] = "reading"
        self.errors: dict[str, str] = {}
        self.strangers: dict[str, str] = {}  # the files that gave no episode, and why
        self._paths: dict[str, Path] = {}
        self._stamps: dict[str, tuple[int, int]] = {}
        self._rated: dict[str, list[ratings.Entry]] = {}
        self._storing = threading.RLock()

    def refresh(self) -> None:
        """Read the files that are new or have changed, and forget those that are gone."""
        listed = {first.file: (path, first) for path, first in self._files()}
        for name in self._stamps.keys() - listed.keys():
            self._index.cut(self.number, name, 0)
            del self._stamps[name]
            self._forget_faults(name)
        changed = False
        for name, (path, first) in listed.items():
            if self._stamps.get(name) != (stamp := _stamp(path)):
                self._paths[name], self._stamps[name], changed = path, stamp, True
                self.errors.pop(self.WHOLE, None)
                self._read(path, first)
        if not changed:
            self.phase = "ready"
            return
        with self._storing:
            totals = self._index.totals(self.number)
        self._report_strangers(any_read=totals["episodes"] > 0)
        try:
            if not totals["logged"]:
                self.phase = "crediting"
                self._credit()
        finally:
            self.phase = "ready"

    def holds(self, path: Path) -> bool:
        """Say whether this is a file that was read, or one that keeps its ratings."""
        ours = [*self._paths.values(), *map(ratings.sidecar, self._paths.values())]
        ours += [self.run.config, self.run.metrics, self.run.summary] if self.run else []
        return path.resolve() in map(Path.resolve, ours)

    def cannot_rate(self, row: Row) -> str | None:
        """Return why this episode's ratings could not be saved, or None if they can."""
        if not _is_file(path := self._paths[row["file"]]):
            return (
                "Ratings are kept beside the log, and this one came through a pipe: save it first."
            )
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

    def _files(self) -> Iterator[tuple[Path, Place]]:
        """Yield each file, and the place of its first episode."""
        if self.run:
            for path, update, held_out in runs.episode_files(self.run):
                name = f"{path.parent.name}/{path.name}"
                yield path, Place(self.number, name, 0, update, held_out)
        else:
            found = listing(self.source, ratings.SUFFIX)
            for path in found.files:
                name = str(path).removeprefix(f"{Path(self.source)}{os.sep}") * found.searched
                yield path, Place(self.number, valid_text(name), 0)

    def _read(self, path: Path, first: Place) -> None:
        """Index a file. What comes before a bad record stays on show, beside the error."""
        count, source = 0, "-" if path is STDIN else path
        self._forget_faults(first.file)
        try:
            for count, episode in enumerate(stream(source, self._settings), 1):
                self._store(first._replace(place=count - 1), episode)
        except InputError as error:
            is_stranger = first.file and not count  # a folder may hold more than logs
            (self.strangers if is_stranger else self.errors)[first.file] = valid_text(str(error))
        self._index.cut(self.number, first.file, count)

    def _forget_faults(self, file: str) -> None:
        self.errors.pop(file, None)
        self.strangers.pop(file, None)

    def _report_strangers(self, *, any_read: bool) -> None:
        if cause := next(iter(self.strangers.values()), None):
            if not any_read:
                raise InputError(cause)
            log.warning(f"{self.name}: could not read {len(self.strangers)} of its files. {cause}")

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
        """Add the ratings of this session, some of which may be newer than the episode in hand."""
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
