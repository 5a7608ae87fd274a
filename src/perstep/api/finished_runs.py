"""Finding finished runs, telling their methods apart, and comparing them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from perstep.api.contestants import short_name
from perstep.config.flat import gather
from perstep.config.resume import is_free_on_resume
from perstep.core.episode import canonical
from perstep.core.errors import InputError, log
from perstep.core.settings import TrainSettings
from perstep.evaluate.learning_curves import Comparison, Curve, Point, compare_curves
from perstep.trainer.curves import Measured, curve_of, has_success, summary_of
from perstep.trainer.run_folder import RunFolder

_OF_THE_LOSS = ("agg", "barrier", "entropy", "kl", "normalize_advantages")


def run_folders(path: Path) -> list[RunFolder]:
    """Return the folder itself, or else the runs in it and in its folders. Trials lie deeper."""
    patterns = ("config.toml", "*/config.toml", "*/*/config.toml")
    configs = sorted(config for pattern in patterns for config in path.glob(pattern))
    if not configs:
        raise InputError(f"{path} is no run folder, and holds none")
    return [RunFolder(config.parent.resolve()) for config in configs]


def by_method(folders: Sequence[RunFolder]) -> dict[str, list[RunFolder]]:
    """Gather the runs that differ only by seed, under the name of their method."""
    settings = {folder: _settings(folder) for folder in folders}
    named: dict[str, list[RunFolder]] = defaultdict(list)
    for folder, own in settings.items():
        name = method_name(own, list(settings.values()))
        if twin := next((f for f in named[name] if settings[f]["seed"] == own["seed"]), None):
            raise InputError(f"{twin.path} and {folder.path} have the same method and seed")
        named[name].append(folder)
    return named


def method_name(own: Mapping[str, Any], runs: Sequence[Mapping[str, Any]]) -> str:
    """Name a run by its method, and by the settings in which the `runs` of that method differ."""
    peers = [other for other in runs if other["method"] == own["method"]]
    varied = [k for k in own if k != "seed" and any(p.get(k) != own[k] for p in peers)]
    method = short_name(own["method"])
    if sum(short_name(other) == method for other in {run["method"] for run in runs}) > 1:
        method = own["method"]
    return " ".join([method, *(f"{key}={canonical(own[key])}" for key in varied)])


def defining_settings(folder: RunFolder) -> dict[str, Any]:
    """Return the settings that make a run what it is."""
    saved = gather(folder.config, {})
    return {k: v for k, v in saved.items() if k == "updates" or not is_free_on_resume(k)}


def _settings(folder: RunFolder) -> dict[str, Any]:
    summary_of(folder)  # which refuses a run that has not finished
    return defining_settings(folder)


def compared(
    named: Mapping[str, Sequence[RunFolder]], on: Measured, target: float | None
) -> Comparison:
    """Compare by success, or by the return if any run has no success to measure."""
    by_success = all(has_success(folder) for folders in named.values() for folder in folders)
    key: Literal["success", "score"] = "success" if by_success else "score"
    measured = {f: curve_of(f, key, on) for folders in named.values() for f in folders}
    if on == "training":
        measured = {folder: _smoothed(curve) for folder, curve in measured.items()}
    curves = _at_shared_updates(measured)
    runs = {name: {_settings(f)["seed"]: curves[f] for f in own} for name, own in named.items()}
    settings = {name: _settings(folders[0]) for name, folders in named.items()}
    for own in settings.values():
        del own["seed"]
    _warn_of_differences(list(settings.values()))
    return compare_curves(runs, f"{on} {'success' if by_success else 'return'}", target, settings)


def _smoothed(curve: dict[int, Point]) -> dict[int, Point]:
    """Average each result with its neighbours, or else one easy batch would reach the target."""
    values, reach = [point.value for point in curve.values()], len(curve) // 10
    return {
        update: point._replace(value=fmean(values[max(0, place - reach) : place + reach + 1]))
        for place, (update, point) in enumerate(curve.items())
    }


def _at_shared_updates(curves: Mapping[RunFolder, dict[int, Point]]) -> dict[RunFolder, Curve]:
    """A run that was evaluated more often would seem to reach the target sooner."""

    def is_shared(update: int) -> bool:
        return all(update in curve or update > max(curve) for curve in curves.values())

    return {
        folder: [point for n, point in curve.items() if n == max(curve) or is_shared(n)]
        for folder, curve in curves.items()
    }


def _warn_of_differences(settings: Sequence[Mapping[str, Any]]) -> None:
    """Name the settings of the run, the environment and the loss in which the methods differ."""
    of_run = {"env", *TrainSettings.model_fields} - {"method", "learning_rate"}
    keys = sorted({key for own in settings for key in own if key.partition(".")[0] in of_run})
    if varied := [k for k in keys if len({canonical(own.get(k)) for own in settings}) > 1]:
        log.warning("The methods' runs also differ in %s.", ", ".join(varied))
    if varied := [k for k in _OF_THE_LOSS if len({own[k] for own in settings if k in own}) > 1]:
        log.warning("The methods' losses differ in %s. --set makes them equal.", ", ".join(varied))
