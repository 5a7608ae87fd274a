"""TRL's `GRPOTrainer`, with a perstep method's credit for each turn."""

import hashlib
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import trl
from accelerate.utils import gather_object  # type: ignore[import-untyped]
from pydantic import ValidationError
from torch import Tensor

from perstep.core.episode import Episode, Message
from perstep.core.errors import InputError, explain, log, warn_of_slips, warning_once
from perstep.core.protocols import Part
from perstep.integrations.rows import RowCredit, turns

__all__ = ["GRPOTrainer"]

OLDEST, NEWEST = (1, 9), (1, 21)  # the releases of TRL that the tests run on
_HOOKS = "_generate", "_calculate_rewards", "_generate_and_score_completions"
_BATCH_KEYS = {"advantages", "completion_ids", "completion_mask", "num_items_in_batch"}
_STEP_KEYS = {"step_rewards": "reward", "step_states": "state"}


class _Rollout(NamedTuple):
    ids: list[int]
    spans: list[slice]
    completion: str | list[Message]
    extra: dict[str, Any]


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[name-defined, misc]
    """Takes the arguments of `trl.GRPOTrainer`, and these.

    Args:
        method: A name from `perstep methods`, a recipe file, or an estimator: a function, or
            `file.py:name`.
        on_episode: Called as `on_episode(episode, row, environment)` before credit is given, to
            set a `reward` or a `state` on each of `episode.steps`.
        **kwargs: Those that TRL does not take are the method's settings, such as `gamma`. With
            `judge`, the scores of one judge or a list of them are added to the steps' rewards.
    """

    def __init__(
        self,
        *args: Any,
        method: str | Part = "graph",
        on_episode: Callable[[Episode, dict[str, Any], Any], None] | None = None,
        **kwargs: Any,
    ) -> None:
        for hook in _HOOKS:
            _expect(hasattr(super(), hook), f"it has no {hook}")
        self._is_tested = OLDEST <= tuple(map(int, trl.__version__.split(".")[:2])) <= NEWEST
        if not self._is_tested:
            log.warning(f"{_tested_with()} This is TRL {trl.__version__}, so each step is checked.")
        of_trl = inspect.signature(trl.GRPOTrainer).parameters  # type: ignore[attr-defined]
        self._credit = RowCredit(method, {k: v for k, v in kwargs.items() if k not in of_trl})
        self._on_episode = on_episode
        super().__init__(*args, **{k: v for k, v in kwargs.items() if k in of_trl})
        _require_compatible(self.args)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with warning_once():
            return super().train(*args, **kwargs)

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """TRL trims a micro-batch's padding from everything but the advantages."""
        ids, credited = inputs["completion_ids"], inputs.get("credited_ids")
        _expect(
            credited is not None and torch.equal(ids, credited[:, : ids.shape[1]]),
            "the tokens that reach its loss are not those that were credited",
        )
        is_checked = torch.is_grad_enabled() and not self._is_tested
        advantages = inputs["advantages"][:, : ids.shape[1]].detach().requires_grad_(is_checked)
        loss = super().compute_loss(model, inputs | {"advantages": advantages}, *args, **kwargs)
        if is_checked:
            (pull,) = torch.autograd.grad(loss, advantages, retain_graph=True, allow_unused=True)
            _expect(
                pull is not None and not pull[inputs["tool_mask"] == 0].any(),
                "its loss does not take an advantage and a mask for each token",
            )
        return loss

    def _generate(self, prompts: list[Any]) -> Any:
        """Note the turns now, as `mask_truncated_completions` later clears their mask."""
        generated = super()._generate(prompts)
        extras = [value for value in generated if isinstance(value, dict)]  # its place varies
        _expect(len(generated) > 4 and len(extras) == 1, "_generate has other results")
        (_, ids, masks, completions, *_), extra = generated, extras[0]
        if masks and list(map(len, masks)) != list(map(len, ids)):
            _expect(self._is_tested, "_generate has other results, or env_mask another length")
            raise InputError("env_mask must have a 0 or a 1 for each token of completion_ids")
        warn_of_slips(extra, _STEP_KEYS, "rollout_func")
        for key in extra.keys() & _STEP_KEYS:
            if not isinstance(extra[key], list) or len(extra[key]) != len(ids):
                raise InputError(
                    f"{key} must be a list with an entry for each of {len(ids)} rollouts"
                )
        self._rollouts = [
            _Rollout(
                list(map(int, ids[i])),
                turns(masks[i] if masks else [1] * len(ids[i])),
                completions[i],
                {key: extra[key][i] for key in extra.keys() & _STEP_KEYS},
            )
            for i in range(len(ids))
        ]
        return generated

    def _calculate_rewards(self, inputs: Any, prompts: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Make this process's episodes, while its environments are as their rollouts left them."""
        rewards: Tensor = super()._calculate_rewards(inputs, prompts, *args, **kwargs)
        everyone = len(prompts) * self.accelerator.num_processes, len(self.reward_weights)
        _expect(len(self._rollouts) == len(inputs), "it scores without calling _generate")
        _expect(getattr(rewards, "shape", None) == everyone, "_calculate_rewards has another shape")
        outcomes = (rewards * self.reward_weights.to(rewards.device)).nansum(1)
        outcomes[rewards.isnan().all(1)] = torch.nan
        size = self.num_generations if self.model.training else self.num_generations_eval
        first = self.accelerator.process_index * len(prompts)
        self._episodes = []
        for i, (row, rollout) in enumerate(zip(inputs, self._rollouts, strict=True)):
            prompt = prompts[i]
            opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            episode = _checked(
                group=(first + i) // size,
                messages=opening,
                steps=_steps(rollout, self._tokenizer.decode),
                outcome=outcomes[first + i].item(),
                reference=row.get("reference"),
            )
            if self._on_episode:
                environment = self.environments[i] if self.environments else None
                if self._on_episode(episode, row, environment) is not None:
                    raise InputError("on_episode must change the episode in place, and return None")
                episode = _checked(**episode.model_dump(warnings=False))
            self._episodes.append(episode)
        return rewards

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        """Replace TRL's advantages. Every process credits the whole batch, and keeps its rows."""
        self._rollouts, self._episodes = [], []
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs)
        _expect(
            batch.keys() >= _BATCH_KEYS, f"its batch lacks {sorted(_BATCH_KEYS - batch.keys())}"
        )
        _expect(bool(self._episodes), "it scores without calling _calculate_rewards")
        _expect(_holds(batch, self._rollouts), "its batch is not the rollouts, padded on the right")
        rows, width = batch["completion_ids"].shape
        spans = gather_object([rollout.spans for rollout in self._rollouts])
        widest = max(gather_object([width]))
        credit, metrics = self._credit(gather_object(self._episodes), spans, widest)
        self._report(np.ma.masked_invalid(credit).mean(1).filled(0).tolist(), metrics)

        first = self.accelerator.process_index * rows
        advantages = torch.from_numpy(credit[first : first + rows, :width]).to(batch["advantages"])
        learned = batch["completion_mask"] * ~advantages.isnan()
        return batch | {
            "advantages": advantages.nan_to_num(),
            "credited_ids": batch["completion_ids"],
            "tool_mask": learned,  # `completion_mask` is for attention too, and has to stay
            "num_items_in_batch": self.accelerator.gather(learned.sum()).sum(),
        }

    def _report(self, means: Sequence[float], metrics: Mapping[str, float]) -> None:
        logged = self._metrics["train" if self.model.training else "eval"]
        for name, value in metrics.items():
            logged[f"perstep/{name}"].append(value)
        table = self._logs["advantages"]
        for back in range(1, min(len(table), len(means)) + 1):
            table[-back] = means[-back]


def _tested_with() -> str:
    oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
    return f"perstep overrides private methods of TRL, and is tested with {oldest} to {newest}."


def _expect(holds: bool, fault: str) -> None:
    """Refuse a TRL whose private methods have changed, before a wrong advantage is learned from."""
    if not holds:
        raise InputError(f"TRL {trl.__version__} cannot be used: {fault}. {_tested_with()}")


def _holds(batch: Mapping[str, Tensor], rollouts: Sequence[_Rollout]) -> bool:
    rows = batch["completion_ids"].tolist()
    return len(rows) == len(rollouts) and all(
        row[: len(rollout.ids)] == rollout.ids for row, rollout in zip(rows, rollouts, strict=True)
    )


def _require_compatible(args: Any) -> None:
    if args.use_liger_kernel and hasattr(trl.GRPOTrainer, "compute_liger_loss"):  # type: ignore[attr-defined]
        raise InputError(
            f"use_liger_kernel must be off in TRL {trl.__version__}, whose fused loss "
            "has not been tested with an advantage for each token"
        )
    if args.importance_sampling_level != "token":
        raise InputError(
            "importance_sampling_level must be 'token': TRL differentiates a sequence's ratio "
            "through its mean, which gives every turn the episode's mean advantage"
        )
    if args.multi_objective_aggregation != "sum_then_normalize":
        raise InputError(
            "multi_objective_aggregation must be 'sum_then_normalize': "
            "the outcome is the weighted sum of the reward functions"
        )
    if args.scale_rewards != "group":
        log.warning("scale_rewards has no effect here: the method and its settings do the scaling.")


def _steps(rollout: _Rollout, decode: Callable[..., Any]) -> list[dict[str, Any]]:
    """Return a step for each turn: from TRL's messages where it has one a turn, else from text."""
    ids, spans, completion, extra = rollout
    said = completion if isinstance(completion, list) else []
    starts = [i for i, message in enumerate(said) if message.get("role") == "assistant"]
    steps: list[dict[str, Any]] = []
    for turn, span in enumerate(spans):
        if len(starts) == len(spans) and len(said) > 1:
            action, *observation = said[starts[turn] : [*starts, None][turn + 1]]
        else:
            after = ids[span.stop : spans[turn + 1].start if turn + 1 < len(spans) else None]
            action, observation = (decode(x, skip_special_tokens=True) for x in (ids[span], after))
        tokens = {"context": [], "action": ids[span]}
        steps.append({"action": action, "observation": observation or None, "tokens": tokens})
    for key, values in extra.items():
        if values is None:
            continue
        if not hasattr(values, "__len__") or isinstance(values, str) or len(values) != len(steps):
            raise InputError(
                f"{key} needs a value for each turn, and a turn is a run of 1s in env_mask: "
                f"a rollout has {len(steps)} turns, and {key} = {values!r:.80}"
            )
        for step, value in zip(steps, values, strict=True):
            step[_STEP_KEYS[key]] = value
    return steps


def _checked(**fields: Any) -> Episode:
    try:
        return Episode(**json.loads(json.dumps(fields, default=_plain)))
    except ValidationError as error:
        raise InputError(f"a rollout is not a valid episode: {explain(error)}") from error


def _plain(value: Any) -> Any:
    """Return an array as a list, and an image as a digest, by which equal states still meet."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return hashlib.sha256(value.tobytes()).hexdigest() if hasattr(value, "tobytes") else str(value)
