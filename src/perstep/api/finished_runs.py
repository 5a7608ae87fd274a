"""Finding finished runs, telling their methods apart, and comparing them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from perstep.api.contestants import short_name
from perstep.config.flat import gather
from perstep.config.resume import is_free_on_resume
from perstep.core.episode import canonical
from perstep.core.errors import InputError, log
from perstep.evaluate.learning_curves import Comparison, compare_curves
from perstep.trainer.curves import Measured, curve_of, has_success, summary_of
from perstep.trainer.run_folder import RunFolder


def run_folders(path: Path) -> list[RunFolder]:
    """Return the folder itself, or else the runs in it and in its folders. Trials lie deeper."""
    patterns = ("config.toml", "*/config.toml", "*/*/config.toml")
    configs = sorted(config for pattern in patterns for config in path.glob(pattern))
    if not configs:
        raise InputError(f"{path} is no run folder, and holds none")
    return [RunFolder(config.parent.resolve()) for config in configs]


def by_method(folders: Sequence[RunFolder]) -> dict[str, list[RunFolder]]:
    """Name runs by their method, and by the settings in which runs of that method differ."""
    settings = {folder: _settings(folder) for folder in folders}
    of_task = (
        {k: v for k, v in own.items() if k.split(".")[0] == "env"} for own in settings.values()
    )
    if len(set(map(canonical, of_task))) > 1:
        log.warning("These runs differ in their environment, so they may not have the same tasks.")
    named: dict[str, list[RunFolder]] = defaultdict(list)
    for folder, own in settings.items():
        peers = [other for other in settings.values() if other["method"] == own["method"]]
        varied = [k for k in own if k != "seed" and any(p.get(k) != own[k] for p in peers)]
        method = short_name(own["method"])
        name = " ".join([method, *(f"{key}={canonical(own[key])}" for key in varied)])
        if twin := next((f for f in named[name] if settings[f]["seed"] == own["seed"]), None):
            raise InputError(f"{twin.path} and {folder.path} have the same method and seed")
        named[name].append(folder)
    return named


def _settings(folder: RunFolder) -> dict[str, Any]:
    """Return the settings that make a run what it is."""
    summary_of(folder)
    saved = gather(folder.config, {})
    return {k: v for k, v in saved.items() if k == "updates" or not is_free_on_resume(k)}


def compared(
    named: Mapping[str, Sequence[RunFolder]], on: Measured, target: float | None
) -> Comparison:
    """Compare by success, or by the return if any run has no success to measure."""
    by_success = all(has_success(folder) for folders in named.values() for folder in folders)
    key: Literal["success", "score"] = "success" if by_success else "score"
    curves = {
        name: {_settings(folder)["seed"]: curve_of(folder, key, on) for folder in folders}
        for name, folders in named.items()
    }
    settings = {name: _settings(folders[0]) for name, folders in named.items()}
    for own in settings.values():
        del own["seed"]
    measure = f"{on} {'success' if by_success else 'return'}"
    return compare_curves(curves, measure, target, settings)
