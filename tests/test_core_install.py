"""What works with the core's packages alone. `test_install.py` installs them for real."""

import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet

from helpers import ROOT
from servers import FakeServer

LOG = ROOT / "examples" / "lake.jsonl"
ECHO = """
class Echo:
    def reset(self, **_):
        return "Say ok.", {}

    def step(self, action):
        return "", float(action == "ok"), True, False, {}
"""


def test_logs_and_hosted_models_need_only_the_core_and_the_rest_names_its_extra(tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    (logs := tmp_path / "logs").mkdir()
    (logs / "a.jsonl").write_bytes(LOG.read_bytes())
    pyarrow.parquet.write_table(pyarrow.table({"reward": [1]}), logs / "b.parquet")
    with FakeServer("ok") as server:
        expected = {
            f"describe {LOG}": (0, "frozen-lake"),
            f"eval {LOG}": (0, "57.8%"),
            f"blame {LOG}": (0, "27 of 64"),
            f"credit {LOG} --out credit.jsonl": (0, "credit.jsonl"),
            f"export {LOG} --as dpo --out pairs.jsonl": (0, "pairs.jsonl"),
            f"view {LOG} --out page.html": (0, "page.html"),
            "methods --json": (0, "gigpo"),
            f"run --env echo.py:Echo --tasks 2 --model {server.url} --out run.jsonl": (0, "100"),
            "eval logs": (2, "pyarrow, from the 'parquet' extra"),
            "eval run.jsonl --by model --where model=fake": (0, "fake"),
            "train --env frozen-lake": (2, "-m pip install 'perstep[train]'"),
            f"run --env frozen-lake --model {server.url}": (2, "`pip install gymnasium`"),
            "run --env echo.py:Echo": (2, "give its URL as --model"),
        }
        command = [sys.executable, ROOT / "tests" / "core_install.py", *expected]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    for line, (status, said) in zip(expected, json.loads(done.stdout), strict=True):
        assert (status, expected[line][1] in said) == (expected[line][0], True), (line, said)
