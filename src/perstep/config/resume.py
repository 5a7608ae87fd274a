"""Which settings may change when a run is resumed."""

from collections.abc import Collection, Container, Iterable, Mapping
from itertools import filterfalse
from typing import Any

from perstep.core.errors import InputError
from perstep.formats.credentials import masked_settings

FREE_ON_RESUME = frozenset(
    {
        "cache_gb",
        "checkpoint_every",
        "compute",
        "concurrency",
        "device",
        "eval_every",
        "gradient_checkpointing",
        "keep_checkpoints",
        "keep_copies",
        "max_cost",
        "merge",
        "pack_tokens",
        "report_to",
        "step_timeout",
        "updates",
    }
)


def require_same(saved: Mapping[str, Any], now: Mapping[str, Any], given: Iterable[str]) -> None:
    """Refuse to resume a run with given settings that would make it another run."""
    saved = masked_settings(saved)
    given = set(given)
    bare = {key.partition(".")[2] for key in given} - {""}  # `STAGE.key` may be saved as `key`
    for key in sorted(filterfalse(is_free_on_resume, given | (bare & saved.keys()))):
        if saved.get(key) != now.get(key):
            raise InputError(
                f"cannot resume with {key} = {now.get(key)!r}: the run has {saved.get(key)!r}"
            )


def is_free_on_resume(key: str) -> bool:
    """Say whether a resumed run may change this setting."""
    return key.partition(".")[0] in FREE_ON_RESUME


def require_not_by_stage(
    saved: Collection[str], given: Collection[str], of_method: Container[str]
) -> None:
    """Refuse one value for all stages where the run has one for each, which would outrank it."""
    for key in sorted(saved):
        stage, _, setting = key.partition(".")
        if key in of_method and setting in given and setting in of_method and setting not in saved:
            raise InputError(f"cannot resume with {setting}: the run has its own for {stage}")
