"""Write the reference, the record's schema and the API's stub, which all follow from the code.

What each setting means, and the notes on single parts, come from `descriptions/*.toml`.
"""

import importlib
import inspect
import json
import tomllib
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path

from catalogue_page import catalogue, result
from markup import WRITTEN, cell, page, table
from pydantic_core import to_jsonable_python
from stub import api_stub
from terms_page import terms_page
from typer.main import get_command

import perstep
from perstep.api.export import ExportSettings
from perstep.api.serving import ServeSettings
from perstep.cli import app
from perstep.core import settings
from perstep.core.arguments import RESOURCES, settings_of
from perstep.core.episode import canonical
from perstep.core.registry import ENVIRONMENTS, PARTS, find_part
from perstep.evaluate.report import EvalSettings
from perstep.formats.maps.fields import FieldMap
from perstep.formats.reading import ReadSettings
from perstep.judges.llm.client import JudgeClient
from perstep.models.server.address import Options
from perstep.pipeline.recipe import ModelSpec
from perstep.pipeline.recipe_files import builtin
from perstep.search.core import SearchSettings
from perstep.viewer.settings import ViewSettings

HERE = Path(__file__).parent
PYTHON = f"""\
What `perstep`, `perstep.rendering` and [`perstep.integrations`](../integrations.md) export keeps
working in later releases. The keyword arguments are the [settings](settings.md). {WRITTEN}"""
BLOCKS = """\
The built-in methods are written with these names, and yours can be too. Each has a docstring.
Those that [the guide](../extending.md) shows keep working, and the changelog tells of changes to
the rest. Other modules are private."""
RECIPES = """\
Each recipe's needs, its stages and the defaults that it changes. [The guide](../methods.md) says
what fidelity and evidence mean, and `perstep methods NAME` shows one recipe."""
SCOPED = """\
`PART.key` is listed where a setting means something else in one part. An objective's name is the
setting for its weight. Each model that a recipe trains has {}."""
UNDESCRIBED = "(undescribed)"
EMPTY = inspect.Parameter.empty
HEADER = ("Setting", "Default", "Meaning")
TASK_KEYS = ("data", "eval_data", "columns")
OTHER_KEYS = (
    "env",
    "compute",
    "judge_scale",
    "prompts",
    "optimize.judge",
    "audit.labels",
    "audit.threshold",
)
MODEL_KEYS = ("model", "learning_rate", "lora_rank", "epochs")
PACKAGES = (
    "core",
    "credit",
    "transforms",
    "judges",
    "rollout",
    "search",
    "models",
    "engine",
    "envs",
)
SHOWN = [
    "perstep.core.excerpt",
    "perstep.core.with_action",
    "perstep.credit.discount",
    "perstep.credit.normalise",
    "perstep.credit.read_signal",
]
ALIASES = {"Judge": "A function from episodes to pairs of a step or an episode and a verdict."}
KINDS = {
    "judge": "Judges",
    "transform": "Transforms",
    "shaping": "Reward shapings",
    "credit": "Estimators",
    "objective": "Objectives",
    "rollout": "Rollout stages",
    "search": "Searches",
    "optimize": "Prompt optimisers",
}
SECTIONS = [  # a title, the scope of its descriptions, its settings, and those listed already
    ("Playing: `run`, and every command that plays", "run", settings.RunSettings),
    ("`train`", "train", settings.TrainSettings, settings.RunSettings),
    ("`train --data`", "train", settings.LogSettings, settings.TrainSettings),
    ("Workers", "compute.", settings.Compute),
    ("`optimize`", "optimize", settings.OptimizeSettings, settings.RunSettings),
    ("`audit --env`", "audit", settings.AuditSettings, settings.RunSettings),
    ("`--search`", "search", SearchSettings),
    ("`serve`", "serve", ServeSettings, settings.RunSettings),
    ("Reading a log", "read", ReadSettings),
    ("Field maps", "fields.", FieldMap),
    ("`eval`", "eval", EvalSettings, ReadSettings),
    ("`export`", "export", ExportSettings, ReadSettings),
    ("`view`", "view", ViewSettings, ReadSettings),
]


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


def commands():
    pieces = ["# Commands", f"[Settings](settings.md) has the keys of `--set`. {WRITTEN}"]
    for name, command in sorted(get_command(app).commands.items()):
        shown = [p for p in command.params if not getattr(p, "hidden", False)]
        flags = [
            p.opts + p.secondary_opts if p.opts[0][0] == "-" else [p.name.upper()] for p in shown
        ]
        lines = [(f"`{'`, `'.join(own)}`", p.help) for own, p in zip(flags, shown, strict=True)]
        pieces += [f"## `perstep {name}`", command.help, note(f"command.{name}")]
        pieces.append(table(("Option", "Meaning"), lines))
        if keys := described().get(f"{name}_json"):
            pieces.append(table(("Key of `--json`", "Meaning"), keys.items()))
    return page(pieces)


def python():
    pieces = ["# Python", PYTHON]
    pieces += [entry(f"perstep.{name}") for name in perstep.__all__]
    pieces += ["## Building blocks", BLOCKS]
    for package in PACKAGES:
        names = sorted(importlib.import_module(f"perstep.{package}").__all__, key=str.casefold)
        pieces.append(f"`perstep.{package}` exports {', '.join(f'`{name}`' for name in names)}.")
    return page([*pieces, *map(entry, SHOWN)])


def entry(path):
    """Return the section on a function or a class: how it is called, and its docstring."""
    module, _, name = path.rpartition(".")
    thing = getattr(importlib.import_module(module), name)
    is_called = inspect.isfunction(thing) or is_dataclass(thing) or hasattr(thing, "_fields")
    head = f"{path}{bare_signature(thing)}\n\n" if is_called else ""
    return f"## `{name}`\n\n```text\n{head}{ALIASES.get(name) or inspect.getdoc(thing)}\n```"


def bare_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def command_settings():
    opening = "Give these as `--set KEY=VALUE`, as keyword arguments, or to `train` in a TOML file."
    pieces = [
        "# Settings",
        f"{opening} Each method also has [its parts' settings](parts.md). {WRITTEN}",
    ]
    for title, scope, model, *inherited in SECTIONS:
        own = defaults_of(model)
        for parent in inherited:
            own = {k: v for k, v in own.items() if (k, v) not in defaults_of(parent).items()}
        prefix = scope if scope.endswith(".") else ""
        lines = [
            (
                f"`{prefix}{key}`",
                shown(default),
                meaning("settings", f"{scope.rstrip('.')}.{key}", key),
            )
            for key, default in own.items()
            if key != "compute"
        ]
        pieces += [f"## {title}", table(HEADER, lines)]
    others = [(f"`{key}`", meaning("settings", key)) for key in OTHER_KEYS]
    pieces += ["## Other settings", table(("Setting", "Meaning"), others)]
    options = [(f"`{k}`", shown(v), meaning("server", k)) for k, v in defaults_of(Options).items()]
    return page([*pieces, "## Options in a server's URL", table(HEADER, options)])


def defaults_of(model):
    return {
        name: EMPTY if field.is_required() else field.get_default(call_default_factory=True)
        for name, field in model.model_fields.items()
    }


def environments():
    tasks = [(f"`env.{key}`", meaning("settings", f"env.{key}")) for key in TASK_KEYS]
    opening = f"Set an environment's settings as `--set env.KEY=VALUE`. {WRITTEN}"
    pieces = ["# Environments", opening, table(("Every environment takes", "Meaning"), tasks)]
    for name in sorted(ENVIRONMENTS):
        make = find_part("environment", name)
        lines = [
            (f"`{key}`", shown(setting.default), meaning(f"env.{name}", key))
            for key, setting in settings_of(make).items()
        ]
        pieces += [f"## `{name}`", f"{summary(make)} {note(f'environment.{name}')}".strip()]
        pieces.append(table(HEADER, lines) if lines else "")
    return page(pieces)


def parts():
    opening = "What a stage of [a recipe](../extending.md) can name, with each setting's default."
    pieces = ["# Parts", f"{opening} {WRITTEN}"]
    of_llm_judges = {key: s.default for key, s in settings_of(JudgeClient, 2).items()}
    for kind, title in KINDS.items():
        lines = []
        for name in sorted(PARTS[kind]):
            part = find_part(kind, name)
            inputs = 2 if kind == "objective" or inspect.isclass(part) else 1
            own = {k: s.default for k, s in settings_of(part, inputs).items() if k not in RESOURCES}
            if of_llm_judges.keys() <= own.keys():
                own = {key: value for key, value in own.items() if key not in of_llm_judges}
            told = f"{summary(part)} {note(f'{kind}.{name}')}".strip()
            lines.append(
                (f"`{name}`", told, ", ".join(f"`{k}` {shown(v)}".strip() for k, v in own.items()))
            )
        pieces += [f"## {title}", table(("Name", "What it does", "Settings"), lines)]
        if kind == "judge":
            shared = ", ".join(f"`{k}` {shown(v)}".strip() for k, v in of_llm_judges.items())
            pieces.append(f"Every LLM judge also takes `judge_model`, {shared}.")
        if kind == "search":
            pieces.append("Every search also takes the [settings of `--search`](settings.md).")
    meanings = [(f"`{key}`", cell(text)) for key, text in sorted(described()["parts"].items())]
    formats = [
        (f"`{key.partition('.')[2]}`", cell(text))
        for key, text in described()["notes"].items()
        if key.startswith("format.")
    ]
    models = ", ".join(f"`MODEL.{key}`" for key in ModelSpec.model_fields if key in MODEL_KEYS)
    pieces += [
        "## What the settings mean",
        SCOPED.format(models),
        table(("Setting", "Meaning"), meanings),
    ]
    return page([*pieces, "## Log formats", table(("Format", "How it is read"), formats)])


def recipes():
    def stage(stage, recipe):
        if weights := getattr(stage, "objectives", None):
            used = ", ".join(name for name, w in weights.items() if recipe.settings.get(name, w))
            told = f"learn `{stage.learn}` ({used})"
        else:
            told = " with ".join(
                f"{kind} `{name.rpartition(':')[2]}`" for kind, name in stage.parts
            )
        return f"{told} [{values(stage.arguments)}]" if stage.arguments else told

    def values(given):
        return ", ".join(f"`{key}` {shown(value)}".strip() for key, value in given.items())

    lines = [
        (
            f"`{r.name}`",
            "ours" if r.source == "perstep" else r.fidelity,
            result(r),
            ", ".join(r.needs),
            ", ".join(stage(one, r) for one in r.stages),
            values({k: v for k, v in r.settings.items() if v or k not in ("entropy", "barrier")}),
            cell(r.notes),
        )
        for r in builtin()
    ]
    header = ("Recipe", "Fidelity", "Evidence", "Needs", "Stages", "Sets", "Notes")
    return page(["# Recipes", f"{RECIPES} {WRITTEN}", table(header, lines)])


@cache
def described():
    """Return the tables of all the description files as one."""
    tables = {}
    for path in sorted((HERE / "descriptions").glob("*.toml")):
        for name, own in tomllib.loads(path.read_text(encoding="utf-8")).items():
            for key, text in own.items():
                if key in tables.setdefault(name, {}):
                    raise ValueError(f"{path.name} describes {name}.{key} a second time")
                tables[name][key] = text
    return tables


def meaning(name, *keys):
    """Return the description of the first of the keys that has one."""
    own = described().get(name, {})
    return cell(next((own[key] for key in keys if key in own), UNDESCRIBED))


def note(key):
    return cell(described()["notes"].get(key, ""))


def summary(part):
    return cell(inspect.getdoc(part).partition("\n")[0])


def shown(default):
    """Return a default as text: none for None or a long one."""
    if default is EMPTY:
        return "(required)"
    text = canonical(to_jsonable_python(default, fallback=lambda _: None))
    return "" if text in ("null", "[]", "{}") or len(text) > 30 else cell(text)


PAGES = {
    "terms.md": terms_page,
    "reference/catalogue.md": catalogue,
    "reference/commands.md": commands,
    "reference/environments.md": environments,
    "reference/parts.md": parts,
    "reference/python.md": python,
    "reference/recipes.md": recipes,
    "reference/settings.md": command_settings,
    "episode.schema.json": schema,
    "../src/perstep/api/__init__.pyi": api_stub,
}

if __name__ == "__main__":
    for name, make in PAGES.items():
        (HERE / name).write_text(make(), encoding="utf-8")
