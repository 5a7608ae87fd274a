import os
import shlex
import sys

import pytest
from hypothesis import settings

import perstep
from perstep.cli import main

from helpers import episode
from loopback import is_isolated

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer otherwise

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("isolated") and not is_isolated():
        pytest.skip("it needs a network of loopback alone: run pytest under tests/loopback.py")
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is no CUDA device")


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
