"""No command replaces a file unasked, shares a path, or exits 0 with nothing done."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import perstep
from perstep.core.files import replacing, write_lines
from perstep.core.outputs import claim, claim_folder

from helpers import ROOT

ECHO = f"--env {ROOT}/tests/games.py:Echo --model MODEL"
REPLACING = {
    "judge many.jsonl --out a.jsonl": "a.jsonl",
    "credit many.jsonl --out a.jsonl": "a.jsonl",
    "export many.jsonl --as sft --out a.jsonl": "a.jsonl",
    "export many.jsonl --as sft --out a.jsonl --set test_share=0.3": "a.test.jsonl",
    "view many.jsonl --out a.html": "a.html",
    "eval many.jsonl --plot a.svg": "a.svg",
}
WITH_A_MODEL = {
    f"audit {ECHO} --plot a.png": "a.png",
    f"run {ECHO} --out a.jsonl": "a.jsonl",
    "serve --model MODEL --port 0 --out a.jsonl": "a.jsonl",
    f"train {ECHO} --out a": "a",
    f"optimize {ECHO} --out a": "a",
}
JUDGES = """
def down(episodes): return [(step, None) for e in episodes for step in e.steps]
def fine(episodes): return [(step, 1) for e in episodes for step in e.steps]
def quiet(episodes): return []
"""


def log(label=lambda number: number % 2 - 0.5, outcome=lambda number: number % 2):
    return [
        perstep.Episode(
            id=f"e{n}",
            task=f"t{n // 2}",
            messages=[{"role": "user", "content": f"q{n // 2}"}],
            steps=[{"action": f"a{n}", "feedback": [{"source": "label", "score": label(n)}]}],
            outcome=outcome(n),
        )
        for n in range(40)
    ]


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.fixture
def cli(cli):
    perstep.write(log(), "many.jsonl")
    Path("mine.py").write_text(JUDGES)
    before = os.umask(0o022)
    yield cli
    os.umask(before)


@pytest.mark.parametrize(("line", "output"), REPLACING.items())
def test_a_file_is_replaced_only_with_force_and_never_under_its_writer(cli, line, output):
    (path := Path(output)).write_text("paid for")
    before = set(Path().iterdir())
    status, _, errors = cli(line)
    assert (status, "--force" in errors) == (2, True)
    with claim(path, appends=True):
        status, _, errors = cli(f"{line} --force")
    assert (status, "another command" in errors) == (2, True)
    assert (path.read_text(), set(Path().iterdir())) == ("paid for", before)
    Path("many.jsonl").chmod(0o600)
    assert cli(f"{line} --force")[0] == 0
    assert path.read_text() != "paid for"
    assert mode(path) == 0o600 or path.suffix == ".svg"  # a plot holds none of the log's text
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(("line", "output"), WITH_A_MODEL.items())
def test_a_command_with_a_model_takes_no_path_that_is_in_use(cli, model_folder, line, output):
    line, path = line.replace("MODEL", str(model_folder)), Path(output)
    with claim(path):
        status, _, errors = cli(line)
    assert (status, "another command" in errors, path.exists()) == (2, True, False)
    path.write_text("paid for")
    assert (cli(line)[0], path.read_text()) == (2, "paid for")


@pytest.mark.parametrize("command", ["judge", "credit"])
def test_an_input_is_never_replaced(cli, command):
    assert "is an input" in cli(f"{command} many.jsonl --out many.jsonl --force")[2]


def test_another_process_holds_a_path_until_it_is_killed(cli, tmp_path):
    code = (
        "from pathlib import Path; from perstep.core.outputs import claim\n"
        "with claim(Path('a.jsonl')): print(flush=True); input()"
    )
    apart = os.environ | {"HOME": str(tmp_path / "other"), "XDG_CACHE_HOME": str(tmp_path / "x")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    Path("link.jsonl").symlink_to("a.jsonl")
    with subprocess.Popen([sys.executable, "-c", code], env=apart, **pipes) as other:
        other.stdout.readline()
        with pytest.raises(perstep.InputError, match="another command"):
            perstep.write([], "link.jsonl")
        other.kill()
    assert cli("judge many.jsonl --out a.jsonl")[0] == 0


def test_a_run_owns_the_files_of_its_folder(cli):
    with claim_folder(Path("run")):
        write_lines(Path("run/episodes/1.jsonl"), ["played"])
        assert "another command" in cli("judge many.jsonl --out run/episodes/1.jsonl --force")[2]
        assert cli("judge many.jsonl --out run/judged.jsonl")[0] == 0


@pytest.mark.parametrize(("source", "copy"), [(0o600, 0o600), (0o440, 0o640), (0o666, 0o644)])
def test_a_copy_is_never_more_readable_than_its_source(cli, source, copy):
    Path("many.jsonl").chmod(source)
    with replacing(Path("a"), like=[Path("log.jsonl"), Path("many.jsonl")]) as draft:
        assert mode(draft) == copy
    write_lines(Path("a"), ["again"])
    assert mode("a") == copy


@pytest.mark.parametrize(
    ("judges", "status", "written"),
    [
        ("mine.py:down", 1, False),
        ("reference", 1, False),
        ("mine.py:down --judge mine.py:fine", 1, True),
        ("mine.py:quiet", 0, True),
        ("loops", 0, True),
    ],
)
def test_judge_fails_without_a_verdict(cli, judges, status, written):
    found, _, errors = cli(f"judge many.jsonl --judge {judges} --out a.jsonl")
    assert (found, Path("a.jsonl").exists()) == (status, written)
    assert ("no verdict" in errors) == bool(status)


@pytest.mark.parametrize("command", ["blame", "audit"])
def test_a_report_fails_if_its_judge_did(cli, command):
    status, out, errors = cli(f"{command} many.jsonl --judge mine.py:down --json")
    assert (status, bool(json.loads(out)), "no verdict" in errors) == (1, True, True)
    assert cli(f"{command} many.jsonl --judge mine.py:fine")[0] == 0


def test_audit_fails_on_labels_of_one_class(cli):
    perstep.write(log(label=lambda _: 1), "good.jsonl")
    status, _, errors = cli("audit good.jsonl --judge loops")
    assert (status, "one class" in errors) == (1, True)


def test_credit_fails_without_an_advantage(cli):
    perstep.write(log(outcome=lambda _: None), "open.jsonl")
    assert (cli("credit open.jsonl --out a.jsonl")[0], Path("a.jsonl").exists()) == (1, False)
