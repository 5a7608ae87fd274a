"""The stub that gives the API's settings their names and types, for editors and type checkers.

`**settings: Unpack[...]` would refuse the settings of a user's own parts, so they are spelt out.
"""

import ast
import inspect
import json
import textwrap
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import perstep
from perstep.api.steering import SteerSettings
from perstep.core import settings
from perstep.formats.reading import ReadSettings

HEAD = """\
# Written by `python docs/generate.py`. A method's own settings go to `**settings`.

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from perstep.api.logs import write as write
from perstep.api.losses import token_loss as token_loss
from perstep.api.publishing import push as push
from perstep.api.steering import Steering
from perstep.config.environment import EnvGiven
from perstep.core.episode import Episode
from perstep.core.protocols import Part
from perstep.evaluate.learning_curves import Comparison
from perstep.formats.reading import Source
from perstep.optimize.result import Result
from perstep.trainer.run_folder import Summary
"""
SETTINGS = {
    "assign_credit": [settings.ModelSettings],
    "compare": [settings.TrainSettings],
    "judge": [settings.ModelSettings],
    "optimize": [settings.OptimizeSettings],
    "read": [ReadSettings],
    "run": [settings.RunSettings],
    "steer": [SteerSettings],
    "train": [settings.LogSettings, ReadSettings],
}
OF_EACH_RUN = {"method", "seed"}
PATHS = {"model", "chat_template", "response_template", "eval_data", "judge_model"}


def api_stub():
    return "\n".join([HEAD, *(function(name, models) for name, models in SETTINGS.items())])


def function(name, models):
    source = getattr(perstep, name)
    [node] = ast.parse(inspect.getsource(source)).body
    given = [ast.unparse(arg) for arg in node.args.args]
    for place, default in enumerate(reversed(node.args.defaults), 1):
        given[-place] += f" = {ast.unparse(default)}"
    given.append("*")
    for arg, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True):
        given.append(ast.unparse(arg) + (f" = {ast.unparse(default)}" if default else ""))
    named = {*inspect.signature(source).parameters, *(OF_EACH_RUN if name == "compare" else ())}
    fields = {key: field for model in models for key, field in model.model_fields.items()}
    given += [
        f"{key}: {hint(key, field)} = ..." for key, field in fields.items() if key not in named
    ]
    lines = "".join(f"    {line},\n" for line in [*given, "**settings: Any"]).replace("'", '"')
    told = textwrap.indent(f'"""{inspect.getdoc(source)}\n"""', "    ")
    return f"def {name}(\n{lines}) -> {ast.unparse(node.returns)}:\n{told}\n"


def hint(key, field):
    """A list or a table can be given in several forms, so its type is `Any`."""
    if key in PATHS:
        return "str | Path | None"
    options = list(dict.fromkeys(alternatives(field.annotation)))
    return "Any" if "Any" in options else " | ".join(options)


def alternatives(annotation):
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        yield from alternatives(inner[0])
    elif origin in (Union, UnionType):
        yield from (name for one in inner for name in alternatives(one))
    elif origin is Literal:
        yield f"Literal[{', '.join(map(json.dumps, inner))}]"
    elif annotation in (int, float, bool, str):
        yield annotation.__name__
    else:
        yield "None" if annotation is NoneType else "Any"
