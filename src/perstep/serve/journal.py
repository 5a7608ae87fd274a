"""Open episodes on disk, so that they take no memory and outlive a killed server."""

import os
import sqlite3
import time
from collections.abc import Iterable
from pathlib import Path

from perstep.episode import Episode
from perstep.errors import InputError
from perstep.files import parse_json
from perstep.formats import native

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS episodes (id TEXT PRIMARY KEY, touched REAL, line TEXT);
CREATE TABLE IF NOT EXISTS keys (key TEXT, episode TEXT, step INTEGER);
CREATE TABLE IF NOT EXISTS log (size INTEGER);
CREATE INDEX IF NOT EXISTS by_age ON episodes (touched);
CREATE INDEX IF NOT EXISTS by_key ON keys (key);
CREATE INDEX IF NOT EXISTS by_episode ON keys (episode);
INSERT INTO log SELECT 0 WHERE NOT EXISTS (SELECT * FROM log);
COMMIT;
"""


class Journal:
    """Holds each episode until it is added to the log, and keys that lead to its steps.

    It is the SQLite file `LOG.journal`, there only while a server runs or after one was killed.
    With no log it is a temporary file, and finished episodes are only counted.
    """

    def __init__(self, log: Path | None) -> None:
        self._log = log
        self._path = log and log.with_name(f"{log.name}.journal")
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
            hint = "; another server is writing this log" * ("locked" in str(error))
            raise InputError(f"{self._path}: {error}{hint}") from error
        if log:
            self._mend(log)

    def load(self, name: str) -> Episode | None:
        """Return the open episode of this id."""
        row = self._db.execute("SELECT line FROM episodes WHERE id = ?", [name]).fetchone()
        return native.from_record(parse_json(row[0].encode())) if row and row[0] else None

    def size(self, name: str) -> int:
        """Return the bytes of an open episode's line."""
        query = "SELECT length(CAST(line AS BLOB)) FROM episodes WHERE id = ?"
        return int(self._db.execute(query, [name]).fetchone()[0])

    def is_written(self, name: str) -> bool:
        query = "SELECT 1 FROM episodes WHERE id = ? AND line IS NULL"
        return bool(self._db.execute(query, [name]).fetchone())

    def find(self, key: str | None, among: str | None = None) -> tuple[str, int] | None:
        """Return the episode and step that a key was last saved with, perhaps in one episode."""
        query = "SELECT episode, step FROM keys WHERE key = ? AND episode = ifnull(?, episode)"
        found = self._db.execute(f"{query} ORDER BY rowid DESC", [key, among]).fetchone()
        return (found[0], found[1]) if found else None

    def save(
        self, episode: Episode, keys: Iterable[tuple[str, int]] = (), spent: str | None = None
    ) -> None:
        """Keep an episode with new keys to its steps, and without its key `spent`."""
        with self._db as db:
            row = episode.id, time.time(), native.encode(episode)
            db.execute("REPLACE INTO episodes VALUES (?, ?, ?)", row)
            db.execute("DELETE FROM keys WHERE key = ? AND episode = ?", [spent, episode.id])
            db.executemany(
                "INSERT INTO keys VALUES (?, ?, ?)", [(k, episode.id, i) for k, i in keys]
            )

    def write(self, name: str) -> None:
        """Move an episode to the log."""
        with self._db as db:
            if self._log:
                [line] = db.execute("SELECT line FROM episodes WHERE id = ?", [name]).fetchone()
                self._mend(self._log)
                with self._log.open("ab") as file:
                    file.write(f"{line}\n".encode())
                    file.flush()
                    os.fsync(file.fileno())
                db.execute("UPDATE log SET size = ?", [_size(self._log)])
            db.execute("UPDATE episodes SET line = NULL, touched = NULL WHERE id = ?", [name])
            db.execute("DELETE FROM keys WHERE episode = ?", [name])

    def write_idle(self, seconds: float) -> None:
        """Move the episodes that nothing has touched for this long to the log."""
        query = "SELECT id FROM episodes WHERE touched <= ? ORDER BY touched"
        for [name] in self._db.execute(query, [time.time() - seconds]).fetchall():
            self.write(name)

    def close(self) -> int:
        """Write what is open, remove the journal, and return how many episodes there were."""
        self.write_idle(-float("inf"))
        [count] = self._db.execute("SELECT count(*) FROM episodes").fetchone()
        self._db.close()
        if self._path:
            self._path.unlink()
        return int(count)

    def _mend(self, log: Path) -> None:
        """Take back a line that was being added at a kill or a full disk. It is still held here."""
        [size] = self._db.execute("SELECT size FROM log").fetchone()
        if _size(log) > size:
            with log.open("rb+") as file:
                file.seek(size)
                tail = file.read()
                lines = self._db.execute("SELECT line FROM episodes WHERE line IS NOT NULL")
                if any(f"{line}\n".encode().startswith(tail) for [line] in lines):
                    file.truncate(size)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
