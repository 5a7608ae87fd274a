"""Metrics as the real trackers' own readers find them."""

import json

import pytest

import perstep
from perstep.trainer import tracking

from games import Echo

pytestmark = pytest.mark.isolated


def tensorboard(run, key):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(run / "tensorboard")).Reload().Tensors(key)
    return {event.step: make_ndarray(event.tensor_proto).item() for event in events}


def mlflow(run, key):
    import mlflow

    [found] = mlflow.search_runs(output_format="list")
    assert (found.info.run_name, found.data.params["method"]) == (run.name, "auto")
    history = mlflow.MlflowClient().get_metric_history(found.info.run_id, key)
    return {point.step: point.value for point in history}


def wandb(run, key):
    """An offline run is a log of records: a checksum, a length, a kind, and then the record."""
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = run.glob("wandb/offline-run-*/*.wandb")
    data, found = path.read_bytes()[7:], {}
    while data:
        size = int.from_bytes(data[4:6], "little")
        record, data = Record.FromString(data[7 : 7 + size]), data[7 + size :]
        row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
        found |= {row["_step"]: row[key]} if key in row else {}
    return found


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())

    def run(tracker):
        small = {"updates": 2, "tasks": 2, "eval_episodes": 4, "report_to": tracker}
        summary = perstep.train(env=Echo, model=model_folder, out=tmp_path / "run", **small)
        lines = (summary.out / "metrics.jsonl").read_text().splitlines()
        return summary, list(map(json.loads, lines))

    return run


@pytest.mark.parametrize("read", [tensorboard, mlflow, wandb])
def test_a_tracker_has_the_numbers_of_the_run_folder(train, read):
    summary, rows = train(read.__name__)
    assert read(summary.out, "loss") == pytest.approx({row["update"]: row["loss"] for row in rows})
    held_out = {0: summary.before.success, 2: summary.after.success}
    assert read(summary.out, "held_out/success") == pytest.approx(held_out)


def test_a_tracker_that_breaks_does_not_end_the_run(train, monkeypatch, caplog):
    monkeypatch.setitem(tracking.TRACKERS, "tensorboard", lambda *_: lambda *_: 1 / 0)
    assert len(train("tensorboard")[1]) == 2
    assert caplog.text.count("tensorboard failed") == 1
