"""Fresh environments outside the checkout, each with only what its install names."""

import os
import subprocess
import sys
import tarfile
import tomllib
import zipfile

import pytest

from helpers import ROOT

pytestmark = pytest.mark.slow

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
UV = [sys.executable, "-m", "uv", "--system-certs"]
LOG = ROOT / "examples" / "lake.jsonl"
TRAIN = "train --updates 1 --set tasks=1 --set samples=2 --set eval_episodes=1 --env"
USES = {
    "train": f"perstep {TRAIN} frozen-lake",
    "diffusion": f"perstep {TRAIN} diffusion",
    "judges": f"perstep judge {LOG} --judge formal",
    "envs": "python -c __import__('perstep.envs.corpus'),__import__('perstep.envs.mcp_client')",
    "vision": "python -c __import__('perstep.envs.visual.drawing'),__import__('resvg_py')",
    "parquet": "python -c __import__('pyarrow.parquet')",
    "ray": "python -c __import__('perstep.cluster.pool')",
}


def call(*command, cwd):
    own = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    return subprocess.run(command, cwd=cwd, env=own, capture_output=True, text=True)


def succeeding(*command, cwd):
    done = call(*command, cwd=cwd)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """It is built from the source archive, which lies beside it."""
    folder = tmp_path_factory.mktemp("wheel")
    succeeding(*UV, "build", "--out-dir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def installed(requirement, folder):
    """Return the folder of the new environment's programs."""
    succeeding(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "env" / "bin" / "python"]
    pinned = ["--no-compile", "--constraint", ROOT / "constraints.txt"]
    succeeding(*pip, "install", *pinned, requirement, cwd=folder)
    return folder / "env" / "bin"


def with_oldest(wheel, folder):
    """Install the wheel beside the oldest release of each package that it requires."""
    succeeding(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    oldest = ["--resolution", "lowest-direct", "--requirement", ROOT / "pyproject.toml"]
    succeeding(*UV, "pip", "install", "--python", "env", *oldest, wheel, cwd=folder)
    return folder / "env" / "bin"


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_the_archives_hold_every_file_of_the_package_and_the_manual(wheel):
    tracked = set(succeeding("git", "ls-files", "src", "docs", cwd=ROOT).splitlines())
    with tarfile.open(next(wheel.parent.glob("*.tar.gz"))) as source:
        assert tracked <= {name.partition("/")[2] for name in source.getnames()}
    with zipfile.ZipFile(wheel) as built:
        wanted = {"perstep/" + name.removeprefix("src/perstep/") for name in tracked}
        assert wanted <= set(built.namelist())


@pytest.mark.parametrize("source", ["wheel", "git", "oldest"])
def test_the_core_works_on_a_log_without_torch(wheel, tmp_path, source):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    if source == "oldest" and sys.version_info >= (3, 13):
        pytest.skip("the oldest NumPy and SciPy have no wheels for this Python")
    if source == "oldest":
        programs = with_oldest(wheel, tmp_path)
    else:
        programs = installed(
            wheel if source == "wheel" else f"git+{ROOT.resolve().as_uri()}", tmp_path
        )
    for absent in ("openai", "pyarrow", "torch"):
        assert call(programs / "python", "-c", f"import {absent}", cwd=tmp_path).returncode
    succeeding(programs / "perstep", "examples", cwd=tmp_path)
    assert "57.8%" in succeeding(programs / "perstep", "eval", "examples/lake.jsonl", cwd=tmp_path)
    assert "27 of 64" in succeeding(programs / "perstep", "blame", LOG, cwd=tmp_path)
    assert "gigpo" in succeeding(programs / "perstep", "methods", "--json", cwd=tmp_path)
    succeeding(programs / "perstep", "view", LOG, "--out", "page.html", cwd=tmp_path)
    assert "<script" in (tmp_path / "page.html").read_text()
    refused = call(programs / "perstep", "train", "--env", "frozen-lake", cwd=tmp_path)
    assert (refused.returncode, "[train]" in refused.stderr) == (2, True)


@pytest.mark.extras
@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - {"dev", "test"}))
def test_each_extra_installs_and_works_alone(wheel, tmp_path, extra):
    program, *arguments = USES[extra].split()
    done = call(installed(f"{wheel}[{extra}]", tmp_path) / program, *arguments, cwd=tmp_path)
    found_nothing = "error: no weight moved" in done.stderr or "error: no verdict" in done.stderr
    assert done.returncode == 0 or found_nothing, done.stderr[-3000:]
