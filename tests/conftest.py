import gc
import os
import re
import shlex
import sys

import pytest
from hypothesis import HealthCheck, settings

import perstep
from perstep.cli import main
from perstep.trainer import report

from helpers import episode
from loopback import is_isolated

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer otherwise

untimed = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("seeded", derandomize=True, database=None, **untimed)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """Where `-m "not (slow or ...)"` leaves a whole file out, spare the time of its imports."""
    left_out = re.fullmatch(r"not \(([\w ]+)\)", config.option.markexpr)
    if left_out and collection_path.match("test_*.py"):
        marks = left_out[1].replace(" or ", "|")
        whole_file = rf"(?m)^pytestmark = \[?\s*pytest\.mark\.({marks})\b"
        return bool(re.search(whole_file, collection_path.read_text("utf-8"))) or None
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hide what is imported from the garbage collector, which takes a second to walk it all."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("isolated") and not is_isolated():
        pytest.skip("it needs a network of loopback alone: run pytest under tests/loopback.py")
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def spared():
    """Spare each tiny run its picture and its waits for the disk, which are most of its time."""
    plot = report.plot
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "plot", lambda *_: None)
        patch.setattr(os, "fsync", os.fstat)
        yield plot


@pytest.fixture
def picture(spared, monkeypatch):
    """Have training draw its curve."""
    monkeypatch.setattr(report, "plot", spared)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    import tiny

    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def no_float64():
    """Run a module's tests on a pretend device that has no float64, as MPS has none."""
    from mps import NoFloat64

    with NoFloat64() as device:
        yield
    assert not device.faults, "\n".join(sorted(device.faults))


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run a command in a folder with a small log, and return its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(perstep.core.errors.log, "handlers", [])
    perstep.write([episode(1, "sa"), episode(0, "sa")], "log.jsonl")

    def call(line):
        monkeypatch.setattr(sys, "argv", ["perstep", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call
