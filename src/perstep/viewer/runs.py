"""What a run folder says of its learning, whether it has ended or is still being written."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from perstep.core.episode import canonical
from perstep.core.errors import InputError
from perstep.core.files import read_toml
from perstep.core.outputs import FOLDER_LOCK
from perstep.evaluate.success import evaluate
from perstep.formats import native
from perstep.trainer.run_folder import RunFolder


def at(path: Path) -> RunFolder | None:
    """Return the run in this folder, even one that has only begun. A config.toml alone is none."""
    run = RunFolder(path)
    marks = (path / FOLDER_LOCK, run.metrics, run.held_out(0), run.episodes(1))
    return run if run.config.is_file() and any(map(Path.exists, marks)) else None


def episode_files(run: RunFolder) -> list[tuple[Path, int, bool]]:
    """Return each file of episodes, with its update and whether its tasks are held out."""
    folders = {run.episodes(0).parent: False, run.held_out(0).parent: True}
    return [
        (path, int(path.stem), held_out)
        for folder, held_out in folders.items()
        for path in sorted(folder.glob("*.jsonl"))
        if path.stem.isdecimal()
    ]


def curves(run: RunFolder) -> dict[str, Any]:
    """Return the run's settings, each metric by update, and the held-out results."""
    rows = _rows(run.metrics)
    series: dict[str, list[tuple[int, float]]] = {}
    for row in rows:
        for name, value in row.items():
            if name != "update" and isinstance(value, int | float):
                series.setdefault(name, []).append((row["update"], value))
    held_out = {row["update"]: row["held_out"] for row in rows if row.get("held_out")}
    settings = _flat(read_toml(run.config))
    is_fit = "data" in settings or any("figures" in result for result in held_out.values())
    for path, update, is_held_out in [] if is_fit else episode_files(run):
        if is_held_out and update not in held_out:  # the start, which has no row of metrics
            held_out[update] = _evaluated(path, path.stat().st_mtime_ns)
    if run.summary.is_file() and 0 not in held_out:  # a reward model's, or its episodes are gone
        held_out[0] = json.loads(run.summary.read_bytes())["before"]
    return {
        "settings": settings,
        "updates": rows[-1]["update"] if rows else 0,
        "finished": run.summary.is_file(),
        "series": series,
        "held_out": [held_out[update] | {"update": update} for update in sorted(held_out)],
    }


def _rows(path: Path) -> list[dict[str, Any]]:
    """Return the rows that are whole. The trainer may be in the middle of the last one."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            rows.append(row | {"update": int(row["update"])})
        except (ValueError, TypeError, KeyError) as error:
            if line.strip():
                raise InputError(f"{path}, line {number}: not a row of metrics") from error
    return rows


@lru_cache(maxsize=256)
def _evaluated(path: Path, modified: int) -> dict[str, Any]:
    return evaluate(list(native.read(path))).model_dump()


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in table.items():
        is_table = isinstance(value, dict)
        flat |= _flat(value, f"{prefix}{key}.") if is_table else {prefix + key: canonical(value)}
    return flat
