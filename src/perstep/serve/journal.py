"""Open episodes on disk, so that they take little memory and outlive a killed server."""

import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from perstep.core.episode import Episode
from perstep.core.errors import InputError
from perstep.formats import native
from perstep.serve import rows
from perstep.serve.ask import RequestError

RECENT_BYTES = 64 * 2**20

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS episodes (id TEXT PRIMARY KEY, touched REAL, line TEXT);
CREATE TABLE IF NOT EXISTS steps (episode TEXT, step INTEGER, row BLOB, UNIQUE (episode, step));
CREATE TABLE IF NOT EXISTS keys (key TEXT, episode TEXT, step INTEGER);
CREATE TABLE IF NOT EXISTS histories (
    episode TEXT, step INTEGER, key TEXT, PRIMARY KEY (episode, step, key)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS log (size INTEGER);
CREATE INDEX IF NOT EXISTS by_age ON episodes (touched);
CREATE INDEX IF NOT EXISTS by_key ON keys (key);
CREATE INDEX IF NOT EXISTS by_episode ON keys (episode);
CREATE INDEX IF NOT EXISTS by_history ON histories (key);
INSERT INTO log SELECT 0 WHERE NOT EXISTS (SELECT * FROM log);
COMMIT;
"""

Place = tuple[str, int]
"""An episode's id, and the index of one of its steps."""


class Journal:
    """Holds each episode until it is added to the log, and keys that lead to its steps.

    It is the SQLite file `LOG.journal`, there only while a server runs or after one was killed or
    could not write. With no log it is a temporary file, and finished episodes are only counted.
    A history is kept until a request extends it, even past its episode's end: whoever comes back
    to it then must not be taken for another who has said the same.
    """

    def __init__(self, log: Path | None) -> None:
        self._log = log
        self._path = log and log.with_name(f"{log.name}.journal")
        self.ledger = log and log.with_name(f"{log.name}.journal-spent")  # it lasts as long
        self._recent = rows.Recent(RECENT_BYTES)
        self.fault: str | None = None  # why a write failed
        self.is_recovered = bool(self._path and self._path.exists())
        if log and ((log.exists() and not log.is_file()) or (_size(log) and not self.is_recovered)):
            raise InputError(
                f"{log} already exists, and is never overwritten: choose another --out"
            )
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._db = sqlite3.connect(self._path or "", timeout=0, check_same_thread=False)
            self._db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise InputError(f"{self._path}: {error}") from error
        self._mend()

    def require_writable(self) -> None:
        if self.fault:
            raise RequestError(f"perstep cannot record, and is stopping: {self.fault}", 507)

    def fail(self, error: Exception) -> None:
        """Note a failed write, and refuse this request and all later ones."""
        self.fault = self.fault or getattr(error, "strerror", None) or str(error)
        self.require_writable()

    def load(self, name: str) -> Episode | None:
        """Return the open episode of this id. Whoever changes it must save it."""
        return self._recent.get(name) or self._read(name)

    def size(self, name: str) -> int:
        """Return about how many bytes an open episode's line has."""
        head = "SELECT length(CAST(line AS BLOB)) FROM episodes WHERE id = :name"
        steps = "SELECT total(length(row)) FROM steps WHERE episode = :name"
        return int(self._db.execute(f"SELECT ({head}) + ({steps})", {"name": name}).fetchone()[0])

    def is_written(self, name: str) -> bool:
        query = "SELECT 1 FROM episodes WHERE id = ? AND line IS NULL"
        return bool(self._db.execute(query, [name]).fetchone())

    def with_reply(self, key: str | None, among: str | None = None) -> list[Place]:
        """Return the last step with this reply's key in each open episode, or in the one given."""
        where = "key = ? AND episode = ifnull(?, episode)"
        query = f"SELECT episode, max(step) FROM keys WHERE {where} GROUP BY episode"
        return self._db.execute(query, [key, among]).fetchall()

    def with_history(self, key: str) -> list[Place]:
        """Return where this history ends unextended, in two episodes at most."""
        query = "SELECT episode, max(step) FROM histories WHERE key = ? GROUP BY episode LIMIT 2"
        return self._db.execute(query, [key]).fetchall()

    def is_unextended(self, place: Place) -> bool:
        query = "SELECT 1 FROM histories WHERE episode = ? AND step = ?"
        return bool(self._db.execute(query, place).fetchone())

    def save(
        self,
        episode: Episode,
        changed: Sequence[int],
        replies: Iterable[tuple[str, int]] = (),
        histories: Iterable[tuple[str, int]] = (),
        extended: int | None = None,
    ) -> None:
        """Keep an episode's new and changed steps, and new keys. Forget the history `extended`."""
        name, steps = str(episode.id), episode.steps
        try:
            with self._writing() as db:
                query = "SELECT ifnull(max(step) + 1, 0) FROM steps WHERE episode = ?"
                [saved] = db.execute(query, [name]).fetchone()
                changed = sorted({*changed, *range(saved, len(steps))})
                head = name, time.time(), rows.head_of(episode)
                db.execute("REPLACE INTO episodes VALUES (?, ?, ?)", head)
                new = [(name, place, rows.row_of(steps, place)) for place in changed]
                db.executemany("REPLACE INTO steps VALUES (?, ?, ?)", new)
                db.execute("DELETE FROM histories WHERE episode = ? AND step = ?", [name, extended])
                for table, keys in (("keys", replies), ("histories", histories)):
                    query = f"INSERT INTO {table} (episode, key, step) VALUES (?, ?, ?)"
                    db.executemany(query, [(name, *key) for key in keys])
        except BaseException:
            self._recent.drop(name)
            raise
        self._recent.keep(episode, [steps[place] for place in changed], self.size(name))

    def write(self, name: str) -> None:
        """Move an episode to the log."""
        self._recent.drop(name)
        with self._writing() as db:
            if self._log and (episode := self._read(name)):
                self._mend()
                with self._log.open("ab") as file:
                    file.write(f"{native.encode(episode)}\n".encode())
                    file.flush()
                    os.fsync(file.fileno())
                db.execute("UPDATE log SET size = ?", [_size(self._log)])
            db.execute("UPDATE episodes SET line = NULL, touched = NULL WHERE id = ?", [name])
            db.execute("DELETE FROM steps WHERE episode = ?", [name])
            db.execute("DELETE FROM keys WHERE episode = ?", [name])

    def write_idle(self, seconds: float) -> None:
        """Move the episodes that nothing has touched for this long to the log, as far as it can."""
        query = "SELECT id FROM episodes WHERE touched <= ? ORDER BY touched"
        with suppress(RequestError):  # it is now the `fault`
            for [name] in self._db.execute(query, [time.time() - seconds]).fetchall():
                self.write(name)

    def close(self) -> int:
        """Write what is open, remove the journal, and return how many episodes there were.

        After a failed write the journal stays, for the next server to go on from.
        """
        self.write_idle(-float("inf"))
        [count] = self._db.execute("SELECT count(*) FROM episodes").fetchone()
        self._mend()
        self._db.close()
        if self.fault and self._log:
            raise InputError(
                f"cannot write {self._log}: {self.fault}. What was recorded is there and in "
                f"{self._path}. Make room, and run the same command to go on."
            )
        if self.fault:
            raise InputError(f"cannot write a temporary file: {self.fault}")
        for path in filter(None, [self._path, self.ledger]):
            path.unlink(missing_ok=True)
        return int(count)

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._db:
                yield self._db
        except (OSError, sqlite3.OperationalError) as error:
            self.fail(error)

    def _read(self, name: str) -> Episode | None:
        head = self._db.execute("SELECT line FROM episodes WHERE id = ?", [name]).fetchone()
        steps = self._db.execute("SELECT row FROM steps WHERE episode = ? ORDER BY step", [name])
        stored = [row for [row] in steps]
        return rows.joined(head[0], stored) if head and head[0] else None

    def _open_lines(self) -> Iterator[str]:
        query = "SELECT id, line FROM episodes WHERE line IS NOT NULL"
        for name, head in self._db.execute(query).fetchall():
            yield head
            if episode := self._read(name):
                yield native.encode(episode)

    def _mend(self) -> None:
        """Take back a line that was being added at a kill or a full disk. It is still held here."""
        [size] = self._db.execute("SELECT size FROM log").fetchone()
        if self._log and _size(self._log) > size:
            with self._log.open("rb+") as file:
                file.seek(size)
                tail = file.read()
                if any(f"{line}\n".encode().startswith(tail) for line in self._open_lines()):
                    file.truncate(size)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
