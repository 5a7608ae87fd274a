"""The generated pages are up to date and true, and the manual builds as a site."""

import csv
import json
import subprocess
import sys
from collections import Counter

import jsonschema
import pytest
from typer.main import get_command

import perstep
from perstep.cli import app
from perstep.core.arguments import settings_of
from perstep.core.loading import import_file
from perstep.core.registry import ENVIRONMENTS, JUDGES, PARTS, find_part
from perstep.core.settings import RunSettings
from perstep.evaluate.report import EvalSettings
from perstep.pipeline.evidence import measured
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe_files import builtin
from perstep.search.core import SearchSettings

from helpers import ROOT

generated = import_file(ROOT / "docs" / "generate.py")
catalogue = import_file(ROOT / "docs" / "catalogue_page.py")


IMPORTS_ADAPTERS = {"reference/environments.md": pytest.mark.slow}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=IMPORTS_ADAPTERS.get(name, ())) for name in generated.PAGES]
)
def test_the_page_is_up_to_date(name):
    assert (ROOT / "docs" / name).read_text(encoding="utf-8") == generated.PAGES[name]()


@pytest.mark.slow
def test_the_site_builds_with_no_broken_anchor(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(build, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "index.html").exists()


def test_the_schema_takes_what_is_written_and_refuses_what_is_not_read(tmp_path):
    checker = jsonschema.Draft202012Validator(json.loads(generated.schema()))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 400}}
    messages = [{"role": "user", "content": [image]}] * 20
    steps = [
        {"action": "a", "context": messages, "tokens": {"context": [1] * n, "action": [1]}}
        for n in (30, 32)
    ]
    log = [perstep.Episode(steps=steps), *perstep.read(ROOT / "examples" / "lake.jsonl")]
    perstep.write(log, path := tmp_path / "log.jsonl")
    lines = list(map(json.loads, path.read_text().splitlines()))
    assert lines[0]["media"]
    assert all("keep" in lines[0]["steps"][1][key] for key in ("context", "tokens"))
    assert all(map(checker.is_valid, lines))
    for bad in ({}, {"steps": [{"reward": "much"}]}, {"steps": [], "status": "fine"}):
        assert not checker.is_valid(bad)


def test_every_part_that_is_named_exists():
    known = {name for recipe in builtin() for name in (recipe.name, *recipe.aliases)}
    known |= {f"--env {name}" for name in ENVIRONMENTS}
    known |= {f"--judge {name}" for name in JUDGES}
    known |= {f"perstep {name}" for name in get_command(app).commands}
    general = {*EvalSettings.model_fields, *RunSettings.model_fields, *SearchSettings.model_fields}
    general |= settings_of(find_part("judge", "rubric")).keys()
    for row in catalogue.rows():
        named = set(filter(None, row["parts"].split(", ")))
        envs = [name for name in ENVIRONMENTS if f"--env {name}" in named]
        own = {f"env.{key}" for name in envs for key in settings_of(find_part("environment", name))}
        assert named - known - {f"--set {key}" for key in general | own} == set(), row["name"]


def test_each_application_names_its_parts_or_says_what_is_lacking():
    shapes = {
        (row["provided"], bool(row["parts"]), bool(row["lacks"]))
        for row in catalogue.rows()
        if row["kind"] != "method"
    }
    assert shapes == {("yes", True, False), ("partly", True, True), ("no", False, True)}


def test_each_system_in_scope_is_covered_or_else_listed():
    if not (scope := ROOT.parent / "shared" / "methods" / "catalogue.tsv").exists():
        pytest.skip("the list of systems in scope is not beside the repository")
    with scope.open(encoding="utf-8") as file:
        kinds = {row["name"]: row["fit"] for row in csv.DictReader(file, delimiter="\t")}
    covered = {name for recipe in builtin() for name in recipe.covers}
    wanted = {n: kind for n, kind in kinds.items() if kind != "method" or n not in covered}
    assert {row["name"]: row["kind"] for row in catalogue.rows()} == wanted
    assert covered <= kinds.keys()


def test_every_description_is_of_something_that_exists():
    text = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    described = generated.described()
    unused = [
        k for own in described.values() for k, v in own.items() if generated.cell(v) not in text
    ]
    parts = [(kind, name) for kind in generated.KINDS for name in PARTS[kind]]
    known = {key for part in parts for key in settings_of(find_part(*part))}
    known |= {k for r in builtin() for s in Pipeline(r, learns=True).slots for k in s.settings}
    known |= {*PARTS["objective"], *generated.ModelSpec.model_fields, "judge_model"}
    assert unused + [k for k in described["parts"] if k.rpartition(".")[2] not in known] == []


def test_the_readme_gives_the_counts_as_they_are():
    readme, found = " ".join((ROOT / "README.md").read_text().split()), catalogue.counts()
    verdicts = Counter(measured()[recipe.name].verdict for recipe in builtin())
    stated = (
        "Of the {all} published methods in scope, {checked} are checked against numbers from their "
        "authors' code, {described} are our reading, and {partial} are partial."
    )
    assert stated.format_map(found) in readme
    assert f"The {verdicts.total()} recipes" in readme
    assert f"{verdicts['helps']} help, {verdicts['learns']} learn" in readme
