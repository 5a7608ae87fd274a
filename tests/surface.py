"""All that perstep offers. `python tests/surface.py` pins it in surface.json."""

import inspect
import json
import re
from pathlib import Path

from pydantic_core import to_jsonable_python
from typer.main import get_command

import perstep
from perstep import core, credit
from perstep.api.export import ExportSettings
from perstep.api.serving import ServeSettings
from perstep.api.steering import Steering, SteerSettings
from perstep.cli import app
from perstep.core import episode, settings
from perstep.core.arguments import RESOURCES, settings_of
from perstep.core.registry import ENVIRONMENTS, PARTS, find_part
from perstep.evaluate.report import EvalSettings
from perstep.formats.maps.fields import FieldMap
from perstep.models.server.address import Options
from perstep.optimize.result import Result
from perstep.optimize.rewriter import Rewriter
from perstep.optimize.study import Study
from perstep.pipeline import recipe as schema
from perstep.pipeline.recipe_files import builtin
from perstep.rollout.groups import Rollouts
from perstep.rollout.plan import Plan
from perstep.search.core import Search, SearchSettings
from perstep.trainer.objectives.token_loss import SampledTokens
from perstep.trainer.run_folder import Summary
from perstep.viewer.settings import ViewSettings

ROOT = Path(__file__).resolve().parents[1]
PINNED = ROOT / "tests" / "surface.json"
REQUIRED = "(required)"
MODELS = [
    *(episode.Episode, episode.Step, episode.Tokens, episode.Feedback, episode.Parent),
    *(settings.RunSettings, settings.TrainSettings, settings.LogSettings, settings.Compute),
    *(settings.OptimizeSettings, settings.AuditSettings, settings.Guidance),
    *(EvalSettings, ExportSettings, ServeSettings, SteerSettings, ViewSettings, SearchSettings),
    *(FieldMap, Options, Summary, Result, schema.Recipe, schema.ModelSpec),
    *(schema.JudgeStage, schema.TransformStage, schema.CreditStage, schema.LearnStage),
]
PROTOCOLS = (perstep.Env, perstep.Judge, perstep.Policy)
SHOWN = {  # those of the building blocks that the guides show
    core: ["excerpt", "with_action"],
    credit: ["Batch", "Credit", "discount", "normalise", "read_signal"],
}
GIVEN = {  # the methods that the docs name, of what a user's part is given
    perstep.Model: "generate reply probabilities with_sampling conversation count",
    Plan: "play again count",
    Rollouts: "branch",
    Search: "propose put score step_scores critique ask",
    Study: "play batch validate",
    Rewriter: "rewrite",
    Steering: "__call__",
    credit.Batch: "once keyed",
}


def plain(default):
    """A prompt or a table may be reworded, and so only a short default is pinned."""
    if default is inspect.Parameter.empty:
        return REQUIRED
    value = to_jsonable_python(default, fallback=lambda _: "...")
    return value if len(json.dumps(value)) < 60 else "..."


def signature(function):
    """A parameter that can be given by its place has that place in its name."""
    parameters = enumerate(inspect.signature(function).parameters.values())
    return {
        f"{place}:{p.name}" if p.kind < p.VAR_POSITIONAL else p.name: plain(p.default)
        for place, p in parameters
        if p.kind != p.VAR_KEYWORD
    }


def settings_with(part, inputs):
    own = settings_of(part, inputs).items()
    return {key: plain(setting.default) for key, setting in own if key not in RESOURCES}


def offered():
    """Yield each thing's name, and its arguments, flags or settings with their defaults."""
    for module, names in {perstep: perstep.__all__, **SHOWN}.items():
        for name in names:
            thing = getattr(module, name)
            is_plain = thing not in (*MODELS, *PROTOCOLS) and not name.endswith("Error")
            yield f"{module.__name__}.{name}", signature(thing) if is_plain else {}
    for kind, methods in GIVEN.items():
        for name in methods.split():
            yield f"{kind.__name__}.{name}", signature(getattr(kind, name))
    batch = credit.Batch([perstep.Episode(steps=[{}], outcome=1)])
    documented = re.findall(r"`(\w+)`", (ROOT / "docs" / "extending.md").read_text())
    yield "batch", {name: None for name in sorted(documented) if hasattr(batch, name)}
    yield "tokens", dict.fromkeys(SampledTokens._fields)
    for model in MODELS:
        yield model.__name__, signature_of_model(model)
    for name, command in get_command(app).commands.items():
        flags = {flag: p for p in command.params for flag in p.opts + p.secondary_opts}
        yield f"perstep {name}", {flag: plain(p.default) for flag, p in flags.items()}
    for name in ENVIRONMENTS:
        yield f"env {name}", settings_with(find_part("environment", name), 0)
    for kind in PARTS.keys() - {"environment"}:
        for name in PARTS[kind]:
            part = find_part(kind, name)
            inputs = 1 + (kind == "objective" or inspect.isclass(part))
            yield f"{kind} {name}", settings_with(part, inputs)
    for recipe in builtin():
        names = dict.fromkeys([*recipe.aliases, *recipe.covers], "(name)")
        yield f"recipe {recipe.name}", names | {k: plain(v) for k, v in recipe.settings.items()}


def signature_of_model(model):
    return {
        name: REQUIRED
        if field.is_required()
        else plain(field.get_default(call_default_factory=True))
        for name, field in model.model_fields.items()
    }


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(own)}" for name, own in sorted(offered()))
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
