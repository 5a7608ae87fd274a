"""Every published system in scope is in the catalogue, and what that names exists."""

import csv

import pytest
from typer.main import get_command

from perstep.cli.options import app
from perstep.envs import BUILTIN
from perstep.judges import JUDGES
from perstep.parts import import_file
from perstep.recipes.schema import builtin

from helpers import ROOT

catalogue = import_file(ROOT / "docs" / "catalogue.py")


def test_the_page_is_up_to_date():
    assert (ROOT / "docs" / "catalogue.md").read_text(encoding="utf-8") == catalogue.page()


def test_every_part_that_is_named_exists():
    known = {recipe.name for recipe in builtin()} | {f"--env {name}" for name in BUILTIN}
    known |= {f"--judge {name}" for name in JUDGES}
    known |= {f"perstep {name}" for name in get_command(app).commands}
    named = {part for row in catalogue.rows() for part in row["parts"].split(", ") if part}
    assert named - known == set()


def test_each_system_in_scope_is_covered_or_else_listed():
    if not (scope := ROOT.parent / "shared" / "methods" / "catalogue.tsv").exists():
        pytest.skip("the list of systems in scope is not beside the repository")
    with scope.open(encoding="utf-8") as file:
        kinds = {row["name"]: row["fit"] for row in csv.DictReader(file, delimiter="\t")}
    covered = {name for recipe in builtin() for name in recipe.covers}
    wanted = {n: kind for n, kind in kinds.items() if kind != "method" or n not in covered}
    assert {row["name"]: row["kind"] for row in catalogue.rows()} == wanted
    assert covered <= kinds.keys()
