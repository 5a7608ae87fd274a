"""Improving a frozen model's prompt, tool descriptions or memory."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from perstep.api.rollouts import rollouts_of, server_of
from perstep.api.weights import fingerprints, require_same_weights
from perstep.config.environment import EnvGiven
from perstep.config.flat import gather
from perstep.config.resolve import Config, resolve
from perstep.config.resume import require_same
from perstep.core.arguments import DEVICE
from perstep.core.console import stderr
from perstep.core.data import Data
from perstep.core.episode import Episode
from perstep.core.errors import InputError, needs_extras, require_known, warning_once
from perstep.core.files import remove
from perstep.core.loading import located
from perstep.core.outputs import claim_folder
from perstep.core.prompts import replacing_prompts
from perstep.core.protocols import Part
from perstep.core.settings import GUIDANCE, Guidance, OptimizeSettings, TrainSettings
from perstep.evaluate.success import evaluate
from perstep.formats import native
from perstep.judges.llm.options import text_or_file
from perstep.models.base import Model
from perstep.models.ledger import LEDGER
from perstep.models.loading import open_model
from perstep.models.masking import masking
from perstep.models.usage import metered, require_prices
from perstep.optimize.notebook import STATE, Notebook, State, saved_state
from perstep.optimize.result import Result, diff, score_gain, success_gain
from perstep.optimize.rewriter import Rewriter, instructing
from perstep.optimize.splits import Practice, splits
from perstep.optimize.study import Study
from perstep.pipeline.judging import full_name, judges_of
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe import JudgeStage, OptimizeStage, Recipe
from perstep.pipeline.recipe_files import builtin, find
from perstep.rollout.statistics import require_some
from perstep.rollout.tasks import Task, Tasks, numbered
from perstep.trainer.context import Context, run_stages

_FRONT_MATTER = re.compile(r"(---\n(?:[\w-]+:.*\n)(?:.*\n)*?---\n\s*)?((?s:.*))")


@warning_once()
def optimize(
    *,
    out: str | Path,
    env: EnvGiven = None,
    model: str | Path | None = None,
    prompt: str | Path | None = None,
    method: str | Part | None = None,
    judge: str | Path | Part | Sequence[str | Path | Part] | None = None,
    resume: bool = False,
    **settings: Any,
) -> Result:
    """Improve the words that a model is shown, and test the result on tasks that had no say in it.

    Args:
        out: A new folder. Afterwards, `run(guidance=out)` plays with the result.
        env: A built-in name, `file.py:Name`, a class, or `{"name": ..., **its_settings}`.
        model: A hub name, a model or adapter folder, a run folder, or a server's URL.
        prompt: A file with the system prompt or skill to start from. It is only read.
        method: A name from `perstep methods`, a recipe file, or `file.py:name`.
        judge: One or more whose feedback the rewriter reads, besides the method's own.
        resume: Go on with the optimisation in `out`, with its saved settings.
        **settings: Such as `budget` and `judge_model`; see `perstep docs steering`.
    """
    named = {"env": env, "model": model, "prompt": prompt, "method": method, "judge": judge}
    given, folder = gather(None, named | settings), Path(out)
    saved = _earlier(folder, resume, given)
    config = _configured((saved.settings if saved else {}) | given)
    chosen, rows = config.settings, config.rows()
    if saved and saved.tasks != Tasks(0, *rows).fingerprint:
        rows = numbered(rows[0]), numbered(rows[1])
    practice, test = splits(*rows, chosen)
    if chosen.budget < (least := 2 * (len(practice.validation) + chosen.tasks) * chosen.samples):
        raise InputError(
            f"a budget of {chosen.budget} episodes cannot try one new prompt, which takes {least}: "
            "raise it, or lower validation_tasks"
        )
    fingerprint = Tasks(0, *rows).fingerprint
    if saved:
        require_same(saved.settings, config.flat(), given.keys() - {"budget"})
        if saved.tasks != fingerprint:
            raise InputError(f"cannot resume {folder}: its tasks have changed")
    text = saved.prompt if saved else chosen.prompt and text_or_file(Path(chosen.prompt))
    kept = saved.model_dump(include={"weights", "answers"}) if saved else {}
    state = State(settings=config.flat(), tasks=fingerprint, prompt=text, **kept)
    source = Path(chosen.prompt) if chosen.prompt else None
    budget = metered(chosen.max_cost, ledger=folder / LEDGER, resume=resume)
    with claim_folder(folder, like=source), budget:
        if not saved:
            _earlier(folder, False, given)  # again: another process may have taken it since
        (notebook := Notebook(folder, state)).save()
        try:
            return _optimize(config, practice, test, notebook)
        except (InputError, KeyboardInterrupt):
            if (folder / "episodes").exists():
                stderr.print(f"Stopped. To go on: perstep optimize --resume --out {folder}")
            elif not saved:
                remove(folder / STATE)  # nothing was made, so the name stays free
            raise


def _earlier(folder: Path, resume: bool, given: dict[str, Any]) -> State | None:
    if resume and (saved := saved_state(folder)):
        return saved
    if folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*")):
        advice = ", or add --resume" if (folder / STATE).exists() else ""
        raise InputError(f"{folder} is in use, and is never overwritten: choose another{advice}")
    if resume and "env" not in given:
        raise InputError(f"there is nothing to resume in {folder}")
    return None


def _configured(given: dict[str, Any]) -> Config[OptimizeSettings]:
    name = str(given.pop("method", "gepa"))
    judges = TrainSettings.checked({"judge": given.pop("judge", None)}).judge or ()
    method = Pipeline(_recipe(name, judges), learns=True)
    if "rollouts" in method.resources:
        raise InputError("a judge that plays episodes of its own would escape the budget")
    ours = OptimizeSettings.model_fields.keys()
    require_known(given, {*ours, *method.offered, "env"})
    given |= {key: located(given[key]) for key in ("prompt", "judge_model") if key in given}
    own = method.choose({key: value for key, value in given.items() if key in method.offered})
    given = {key: value for key, value in given.items() if key in ours or key not in method.offered}
    usual = {key: value for key, value in method.run_defaults.items() if key in ours}
    config = resolve(OptimizeSettings, usual | given)
    if DEVICE in own:
        own[DEVICE] = config.settings.device
    for key in ("judge_model", "keep_credentials"):  # the bare key is the rewriter's too
        values = {s.label: s.values(own)[key] for s in method.slots if key in s.settings}
        of_run = getattr(config.settings, key)
        own |= {f"{label}.{key}": value for label, value in values.items() if value != of_run}
    own |= {
        "method": full_name(name) if "." in name else method.recipe.name,
        "judge": list(map(full_name, judges)) or None,
        "judge_model": config.settings.judge_model,
        "keep_credentials": config.settings.keep_credentials,
    }
    return replace(config, method=method, method_settings=own)


def _recipe(name: str, judges: Sequence[str]) -> Recipe:
    """Return the method's recipe, with these judges after its own."""
    is_part = ":" in name and not name.endswith(".toml")
    recipe = Recipe(name=name, stages=(OptimizeStage(optimize=name),)) if is_part else find(name)
    *stages, last = recipe.stages
    if not isinstance(last, OptimizeStage) or not all(isinstance(s, JudgeStage) for s in stages):
        known = ", ".join(r.name for r in builtin() if isinstance(r.stages[-1], OptimizeStage))
        raise InputError(f"{recipe.name} does not improve prompts or memory. These do: {known}")
    settings = recipe.settings
    for added in map(judges_of, judges):
        stages += [stage for stage in added.stages if stage not in stages]
        offered = Pipeline(added, learns=False, resources=("chat", "engine")).offered
        settings = {k: v for k, v in added.settings.items() if k in offered} | settings
    return recipe.model_copy(update={"stages": (*stages, last), "settings": settings})


def _optimize(
    config: Config[OptimizeSettings], practice: Practice, test: list[Task], notebook: Notebook
) -> Result:
    settings, original = config.settings, config.settings.guidance or Guidance()
    parts = _FRONT_MATTER.match(notebook.state.prompt or "")
    assert parts
    if settings.prompt:
        original = instructing(original, parts[2].strip())
    with ExitStack() as stack, replacing_prompts(config.method_settings["prompts"]):
        study = _study(config, original, practice, notebook, stack)
        weights = fingerprints(config.flat())
        require_same_weights(notebook.state.weights, weights)
        notebook.state.weights.update(weights)
        notebook.save()
        assert config.method
        optimizer = config.method.only("optimize").bind(config.method_settings, Context())
        guidance = study.run(optimizer.call)
        before = study.measure(original, test, "test")
        after = before if guidance == original else study.measure(guidance, test, "test")
    require_some(after)
    result = Result(
        out=notebook.folder,
        guidance=guidance,
        diff=diff(original, guidance, study.rewriter.described),
        before=evaluate(before),
        after=evaluate(after),
        success=None if after is before else success_gain(before, after),
        score=None if after is before else score_gain(before, after, settings.score),
        episodes=study.spent,
        tried=len(study.tried),
    )
    native.write(before, notebook.folder / "before.jsonl")
    native.write(after, notebook.folder / "after.jsonl")
    notebook.write("prompt.md", (parts[1] or "") + guidance.instructions)
    notebook.write(GUIDANCE, guidance.model_dump_json(indent=1))
    notebook.write("result.json", result.model_dump_json(indent=1))
    return result


def _study(
    config: Config[OptimizeSettings],
    original: Guidance,
    practice: Practice,
    notebook: Notebook,
    stack: ExitStack,
) -> Study:
    """A local policy is loaded once, and is also the rewriter unless `judge_model` names one."""
    assert config.method
    settings = config.settings
    if server := server_of(settings):
        require_prices(server.model, server.options.prices)
        rollouts = rollouts_of(config, server)
        context = Context(chat=partial(open_model, settings.model, settings))
    else:
        with needs_extras():
            from perstep.engine.core import Engine
            from perstep.engine.hardware import explaining_memory
            from perstep.models.local import LocalModel
        stack.enter_context(explaining_memory())
        rollouts = rollouts_of(config, engine := Engine.load(settings))
        context = Context(engine=lambda: engine, chat=cache(lambda: LocalModel(engine)))
    chat: Model = open_model(settings.judge_model) if settings.judge_model else context.get("chat")
    judges = config.method.stages(config.method_settings, context)

    def judge(episodes: list[Episode]) -> list[Episode]:
        return run_stages(judges, Data(episodes), context).episodes

    rewriter = Rewriter(masking(chat, settings.keep_credentials), settings, notebook)
    return Study(original, settings, practice, rollouts, judge, rewriter, notebook)
