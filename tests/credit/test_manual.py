"""The pages on credit say what the code does."""

import re

import pytest

from perstep.core.arguments import settings_of
from perstep.core.loading import load
from perstep.pipeline.recipe import CreditStage
from perstep.pipeline.recipe_files import builtin

from helpers import ROOT, advantages, near

CREDIT, METHODS = ((ROOT / "docs" / name).read_text() for name in ("credit.md", "methods.md"))
RECIPES = [
    r
    for r in builtin()
    if r.family == "credit" and any(isinstance(stage, CreditStage) for stage in r.stages)
]


def test_a_new_estimator_takes_at_most_twenty_lines(tmp_path):
    [code] = [c for c in re.findall(r"```python\n(.*?)```", CREDIT, re.DOTALL) if "def judged" in c]
    assert len(code.splitlines()) <= 20
    (tmp_path / "mine.py").write_text(code)
    log = [{"task": "t", "outcome": 1, "steps": [{"judge": score}]} for score in (3, 1, None)]
    assert advantages(log, f"{tmp_path}/mine.py:judged") == near([[0.5], [-0.5], [None]])


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
def test_each_recipe_has_a_row_with_its_fidelity(recipe):
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in METHODS.splitlines()]
    [row] = [row for row in rows if len(row) > 3 and f"`{recipe.name}`" in row[0]]
    assert row[3] == ("ours" if recipe.source == "perstep" else recipe.fidelity)


def test_each_setting_of_an_estimator_is_named():
    stages = (stage for recipe in RECIPES for stage in recipe.stages)
    estimators = {stage.credit for stage in stages if isinstance(stage, CreditStage)}
    settings = {key for name in estimators for key in settings_of(load(name, "estimator"), 1)}
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [key for key in settings if f"`{key}`" not in pages] == []
