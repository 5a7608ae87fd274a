"""Write the pages that follow from the code, and from catalogue.tsv."""

import csv
import inspect
import json
from pathlib import Path

from typer.main import get_command

import perstep
from perstep.cli import app
from perstep.core.arguments import RESOURCES, settings_of
from perstep.core.episode import canonical
from perstep.core.loading import load
from perstep.core.registry import JUDGES, PARTS
from perstep.pipeline.recipe_files import builtin

HERE = Path(__file__).parent
WRITTEN = "This page is written by `python docs/generate.py`."
CATALOGUE = """\
# The catalogue

Where to find each published system. {written}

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


PYTHON = f"""\
What `perstep`, [`perstep.credit`](credit.md#your-own-method) and
[`perstep.integrations`](integrations.md) export keeps working in later releases. Other modules are
private. [The record](record.md) describes `Episode`, and [Branches](rollouts.md) `Branch`.
{WRITTEN}"""


def rows():
    with (HERE / "catalogue.tsv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def table(header, lines):
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines)
    )


def by_name(lines):
    return sorted(lines, key=lambda cells: cells[0].casefold())


def catalogue():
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
    return CATALOGUE.format(
        written=WRITTEN,
        methods=table(("Method", "Recipe", "Fidelity", "What the recipe does"), by_name(methods)),
        uncovered=table(("Method", "What it needs"), uncovered),
        others=table(
            ("System", "Kind", "Parts that give the mechanism", "You bring"), by_name(others)
        ),
    )


def commands():
    parts = ["# Commands", f"[Settings](settings.md) has the keys of `--set`. {WRITTEN}"]
    for name, command in sorted(get_command(app).commands.items()):
        shown = [p for p in command.params if not getattr(p, "hidden", False)]
        flags = [
            p.opts + p.secondary_opts if p.opts[0][0] == "-" else [p.name.upper()] for p in shown
        ]
        lines = [(f"`{'`, `'.join(own)}`", p.help) for own, p in zip(flags, shown, strict=True)]
        parts += [f"## `perstep {name}`", command.help, table(("", "Meaning"), lines)]
    return "\n\n".join(parts) + "\n"


def functions():
    parts = ["# Python", PYTHON]
    for name in perstep.__all__:
        if inspect.isfunction(function := getattr(perstep, name)):
            bare = inspect.signature(function).parameters.values()
            signature = inspect.Signature([p.replace(annotation=p.empty) for p in bare])
            told = f"perstep.{name}{signature}\n\n{inspect.getdoc(function)}"
            parts += [f"## `{name}`", f"```text\n{told}\n```"]
    return "\n\n".join(parts) + "\n"


def recipes():
    names = {path: name for paths in PARTS.values() for name, path in paths.items()}

    def stage(stage, recipe):
        [(kind, part), *_] = ((k, v) for k, v in stage if k != "live")
        weights = getattr(stage, "objectives", {}).items()
        objectives = ", ".join(name for name, w in weights if recipe.settings.get(name, w))
        return f"{kind} `{names.get(part, part)}`" + f" ({objectives})" * bool(objectives)

    def settings(recipe):
        own = {k: v for k, v in recipe.settings.items() if v or k not in ("entropy", "barrier")}
        shown = {key: canonical(value) for key, value in own.items()}
        return ", ".join(f"`{k}`" + f" {v}" * (len(v) < 20) for k, v in shown.items())

    lines = [
        (f"`{r.name}`", ", ".join(stage(one, r) for one in r.stages), settings(r))
        for r in builtin()
    ]
    opening = f"Each recipe's stages, and the defaults that it changes. {WRITTEN}"
    return f"# Recipes\n\n{opening}\n\n{table(('Recipe', 'Stages', 'Sets'), lines)}\n"


def parts():
    def line(name, path, inputs):
        part = load(path, "part", JUDGES)
        keys = settings_of(part, inputs + inspect.isclass(part))
        summary = inspect.getdoc(part).splitlines()[0].replace("|", r"\|")
        return f"`{name}`", summary, ", ".join(f"`{k}`" for k in keys if k not in RESOURCES)

    opening = f"What a stage of [your own recipe](credit.md#your-own-method) can name. {WRITTEN}"
    pieces = ["# Parts", opening]
    for kind, paths in (PARTS | {"objectives": PARTS["objective"]}).items():
        lines = [line(*named, 1 + (kind == "objectives")) for named in sorted(paths.items())]
        pieces += [f"## `{kind}`", table(("Name", "What it does", "Settings"), lines)]
    return "\n\n".join(pieces) + "\n"


def schema():
    """A line as perstep writes it, with its differences and its table of media."""
    whole, count = perstep.Episode.model_json_schema(), {"type": "integer", "minimum": 0}
    parts = whole["$defs"]
    for with_meta in (whole, parts["Step"], parts["Feedback"]):
        with_meta["additionalProperties"] = True
    media = {"type": "object", "additionalProperties": {"type": "string"}}
    whole["properties"] = {"format": {"const": 1}, **whole["properties"], "media": media}
    parts["Tokens"]["properties"]["keep"] = count
    contexts = parts["Step"]["properties"]["context"]["anyOf"]
    contexts.append({"type": "object", "properties": {"keep": count, "then": contexts[0]}})
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | whole, indent=1) + "\n"


PAGES = {
    "catalogue.md": catalogue,
    "commands.md": commands,
    "parts.md": parts,
    "python.md": functions,
    "recipes.md": recipes,
    "episode.schema.json": schema,
}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (HERE / name).write_text(page(), encoding="utf-8")
