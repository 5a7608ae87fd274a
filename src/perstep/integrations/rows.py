"""Credit for trainers that keep an episode as one row of tokens, with a mask of the model's own."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from perstep.core.arrays import Floats
from perstep.core.data import Data
from perstep.core.episode import Episode
from perstep.core.errors import InputError, log
from perstep.core.loading import part_name
from perstep.core.protocols import Metrics, Part
from perstep.pipeline.judging import with_judges
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe import CreditStage, JudgeStage, LearnStage, Recipe
from perstep.pipeline.recipe_files import find
from perstep.trainer.context import Context, run_stages

_OUR_DEFAULTS = {"entropy", "barrier", "normalize_advantages"}  # to turn one off changes nothing


def turns(mask: Sequence[int]) -> list[slice]:
    """Return the runs of the model's own tokens."""
    runs = (list(run) for own, run in groupby(range(len(mask)), lambda i: bool(mask[i])) if own)
    return [slice(run[0], run[-1] + 1) for run in runs]


class RowCredit:
    """A method's stages up to learning, which give an advantage for each token of each row."""

    def __init__(self, given: str | Part, settings: Mapping[str, Any]) -> None:
        recipe, settings = find(name := part_name(given)), dict(settings)
        if judges := settings.pop("judge", None):
            listed = judges if isinstance(judges, list | tuple) else [judges]
            recipe = with_judges(recipe, list(map(part_name, listed)))
        if not any(isinstance(stage, CreditStage) and not stage.live for stage in recipe.stages):
            raise InputError(f"the method {name} gives no advantages outside `perstep train`")
        for stage in recipe.stages:
            if isinstance(stage, JudgeStage) and stage.live and stage.name == "value":
                raise InputError(
                    f"the method {name} runs only in `perstep train`: it needs {stage.judge}"
                )
        method = Pipeline(recipe, learns=False)
        self._name, self._stages = name, method.stages(method.choose(settings), Context())
        if left_out := _left_out(recipe, method):
            log.warning(
                f"Of the method {name}, only the advantages are used here. Playing and the loss "
                f"are the trainer's, so this is left out: {', '.join(left_out)}."
            )

    def __call__(
        self, episodes: Sequence[Episode], spans: Sequence[Sequence[slice]], width: int
    ) -> tuple[Floats, Metrics]:
        """Return rows of `width` advantages, with NaN wherever there is nothing to learn."""
        numbered = [e.model_copy(update={"id": str(row)}) for row, e in enumerate(episodes)]
        context = Context()
        credited = run_stages(self._stages, Data(numbered), context).episodes
        rows = {str(row): row for row in range(len(episodes))}
        advantages = np.full((len(episodes), width), np.nan)
        for episode in credited:  # a filter may have left some out
            row = rows.pop(episode.id or "", None)
            if row is None or len(episode.steps) != len(spans[row]):
                raise InputError(
                    f"the method {self._name} adds or splits steps or episodes, "
                    "which a trainer with one row for each episode cannot learn from"
                )
            for step, span in zip(episode.steps, spans[row], strict=True):
                if step.train and step.advantage is not None:
                    by_token = step.tokens and step.tokens.advantages
                    advantages[row, span] = by_token or step.advantage
        return advantages, context.metrics


def _left_out(recipe: Recipe, method: Pipeline) -> list[str]:
    """Name a recipe's settings, objectives and live stages that only `perstep train` applies."""
    names = [
        f"{key} = {value!r}"
        for key, value in recipe.settings.items()
        if key not in method.offered and (value or key not in _OUR_DEFAULTS)
    ]
    for stage in recipe.stages:
        if isinstance(stage, LearnStage):
            names += sorted(stage.objectives.keys() - LearnStage(learn="policy").objectives.keys())
        elif isinstance(stage, JudgeStage):
            names += [f"the judge {stage.name}"] * bool(stage.live or stage.uses)
        elif stage.live:
            names += stage.model_dump(include={"rollout", "transform", "credit"}).values()
    return names
