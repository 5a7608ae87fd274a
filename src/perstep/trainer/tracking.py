"""Sending each update's metrics to TensorBoard, Weights & Biases or MLflow as well."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from perstep.core.episode import canonical
from perstep.core.errors import InputError, log, needs_extras
from perstep.core.loading import describe
from perstep.core.settings import Tracker

_Send: TypeAlias = Callable[[dict[str, float], int], object]


@contextmanager
def tracked(
    names: Sequence[Tracker], folder: Path, settings: Mapping[str, Any]
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield what reports a row of metrics. Once it has started, no tracker can end the run."""
    senders: dict[str, _Send] = {}

    def track(row: Mapping[str, Any]) -> None:
        for name, send in senders.items():
            with _forgiven(name):
                send(numbers(row), row["update"])

    with ExitStack() as stack:
        for name in dict.fromkeys(names):
            stack.callback(_forgiven(name)((own := ExitStack()).close))
            try:
                with needs_extras():
                    senders[name] = TRACKERS[name](folder.resolve(), settings, own)
            except Exception as error:
                cause = error if isinstance(error, InputError) else describe(error)
                raise InputError(f"report_to = {name!r} cannot start: {cause}") from error
        yield track


def numbers(row: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Return a row's numbers. Those within `held_out` get names such as `held_out/success`."""
    found = {prefix + key: value for key, value in row.items() if isinstance(value, int | float)}
    for key, value in row.items():
        if isinstance(value, Mapping):
            found |= numbers(value, f"{prefix}{key}/")
    return found


def _tensorboard(folder: Path, settings: Mapping[str, Any], stack: ExitStack) -> _Send:
    from tensorboard.summary import Writer

    stack.callback((writer := Writer(str(folder / "tensorboard"))).close)

    def send(values: dict[str, float], step: int) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)
        writer.flush()

    return send


def _wandb(folder: Path, settings: Mapping[str, Any], stack: ExitStack) -> _Send:
    import wandb

    name = folder.name
    run = stack.enter_context(wandb.init(dir=folder, config=dict(settings), name=name, group=name))
    return lambda values, step: run.log(values, step=step, commit=True)


def _mlflow(folder: Path, settings: Mapping[str, Any], stack: ExitStack) -> _Send:
    import mlflow

    stack.enter_context(mlflow.start_run(run_name=folder.name))
    mlflow.log_params({key: canonical(value) for key, value in settings.items()})
    return lambda values, step: mlflow.log_metrics(values, step=step)


@contextmanager
def _forgiven(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning(name + " failed, and metrics.jsonl has what it lacks: %s", describe(error))


TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
