"""Write catalogue.md, from the recipes and from catalogue.tsv."""

import csv
from pathlib import Path

from perstep.recipes.schema import builtin

HERE = Path(__file__).parent
PAGE = """\
# The catalogue

Where to find each published system. This page is written by `python docs/catalogue.py`.

## Methods

A recipe covers a method if it does what sets that method apart. Only those marked `checked` match
numbers from their authors' code; the rest are [our reading](methods.md), often of an abstract.

{methods}

### Not covered

{uncovered}

## Applications and studies

These join a mechanism to a domain's own data or model, or are a protocol. The parts are our reading
of an abstract, and none of these systems has been reproduced.

{others}
"""


def rows():
    with (HERE / "catalogue.tsv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def table(header, lines):
    body = sorted(lines, key=lambda cells: cells[0].casefold())
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *body))


def page():
    listed = {row["name"] for row in rows()}
    methods = [
        (name, f"`{recipe.name}`", recipe.fidelity, recipe.summary)
        for recipe in builtin()
        for name in recipe.covers
        if name not in listed
    ]
    uncovered = [(row["name"], row["bring"]) for row in rows() if not row["parts"]]
    others = [
        (row["name"], row["kind"], f"`{row['parts']}`".replace(", ", "`, `"), row["bring"])
        for row in rows()
        if row["parts"]
    ]
    return PAGE.format(
        methods=table(("Method", "Recipe", "Fidelity", "What the recipe does"), methods),
        uncovered=table(("Method", "What it needs"), uncovered),
        others=table(("System", "Kind", "Parts that give the mechanism", "You bring"), others),
    )


if __name__ == "__main__":
    (HERE / "catalogue.md").write_text(page(), encoding="utf-8")
