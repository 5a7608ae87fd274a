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

def assign_credit(
    episodes: Iterable[Episode | dict[str, Any]],
    method: str | Part = "graph",
    *,
    thinking: bool | None = ...,
    chat_template_kwargs: Any = ...,
    chat_template: str | Path | None = ...,
    response_template: str | Path | None = ...,
    renderer: str | None = ...,
    model: str | Path | None = ...,
    device: str = ...,
    dtype: Literal["auto", "float32", "bfloat16"] = ...,
    quantize: Literal["nf4"] | None = ...,
    pack_tokens: int | None = ...,
    cache_gb: float | None = ...,
    image_tiles: int = ...,
    **settings: Any,
) -> list[Episode]:
    """Return the episodes with an `advantage` on each step. The given ones are not changed.

    Args:
        episodes: Episodes, or dicts in the same shape.
        method: A name from `perstep methods`, a recipe file, or an estimator: a function, or
            `file.py:name`.
        **settings: The method's settings, such as `gamma`. Given a `model`, and for rollouts an
            `env`, the method's judges run. Without, it reads what they left in the log.
    """

def compare(
    methods: Sequence[str | Part] | Mapping[str, Mapping[str, Any]] = (),
    *,
    env: EnvGiven = None,
    runs: Sequence[str | Path] = (),
    seeds: int = 3,
    out: str | Path | None = None,
    trials: int = 0,
    tune: Mapping[str, Sequence[Any]] | None = None,
    same_loss: bool = True,
    target: float | None = None,
    on: Literal["held-out", "training"] = "held-out",
    workers: int = 0,
    thinking: bool | None = ...,
    chat_template_kwargs: Any = ...,
    chat_template: str | Path | None = ...,
    response_template: str | Path | None = ...,
    renderer: str | None = ...,
    model: str | Path | None = ...,
    device: str = ...,
    dtype: Literal["auto", "float32", "bfloat16"] = ...,
    quantize: Literal["nf4"] | None = ...,
    pack_tokens: int | None = ...,
    cache_gb: float | None = ...,
    image_tiles: int = ...,
    temperature: float = ...,
    top_p: float = ...,
    max_tokens: int | None = ...,
    max_context: int | None = ...,
    stop: Any = ...,
    max_steps: int = ...,
    history: int | Literal["full", "user"] = ...,
    concurrency: int = ...,
    step_timeout: float = ...,
    instructions: str | None = ...,
    guidance: Any = ...,
    tasks: int = ...,
    samples: int = ...,
    max_cost: float | None = ...,
    compute: Any = ...,
    judge: Any = ...,
    updates: int = ...,
    epochs: int = ...,
    minibatches: int = ...,
    lora_rank: int = ...,
    lora_alpha: float = ...,
    lora_targets: Any = ...,
    learning_rate: float | None = ...,
    lr_scheduler: Literal["constant", "linear", "cosine"] = ...,
    warmup_updates: int = ...,
    weight_decay: float = ...,
    adam_beta1: float = ...,
    adam_beta2: float = ...,
    adam_epsilon: float = ...,
    max_grad_norm: float = ...,
    gradient_checkpointing: bool | None = ...,
    eval_episodes: int = ...,
    eval_every: int = ...,
    eval_temperature: float | None = ...,
    checkpoint_every: int = ...,
    keep_checkpoints: int = ...,
    merge: bool = ...,
    report_to: Any = ...,
    **settings: Any,
) -> Comparison:
    """Train each method on the same tasks and seeds, and compare the rest with the first.

    Args:
        methods: Names from `perstep methods`, recipe files or estimators. A dict gives each name
            settings of its own, which may include `method`.
        env: A built-in name, `file.py:Name`, a class, or `{"name": ..., **its_settings}`.
        runs: In place of `methods`, finished run folders, or folders that hold them. Runs that
            differ only by seed are one method.
        seeds: How many runs each method gets.
        out: The folder for the runs, `comparison.json` and `curves.png`. What it already holds is
            continued. By default, the next free one under `runs/`, and none for `runs`.
        trials: How many tuning runs each method gets first, on another seed's training tasks.
        tune: Values to try besides learning rates, for the methods that take them.
        same_loss: Whether methods that differ in more than their loss all get the default loss.
        target: The result that costs are counted up to. By default, 80% of the best gain.
        on: Whether the curves are of held-out tasks, or of each update's own episodes.
        workers: How many runs are trained side by side, on Ray.
        **settings: Those of `train`. A method's setting goes to the methods that take it.
    """

def judge(
    episodes: Iterable[Episode | dict[str, Any]],
    judges: str | Path | Part | Sequence[str | Path | Part],
    *,
    thinking: bool | None = ...,
    chat_template_kwargs: Any = ...,
    chat_template: str | Path | None = ...,
    response_template: str | Path | None = ...,
    renderer: str | None = ...,
    model: str | Path | None = ...,
    device: str = ...,
    dtype: Literal["auto", "float32", "bfloat16"] = ...,
    quantize: Literal["nf4"] | None = ...,
    pack_tokens: int | None = ...,
    cache_gb: float | None = ...,
    image_tiles: int = ...,
    **settings: Any,
) -> list[Episode]:
    """Return the episodes with the judges' feedback. The given ones are not changed.

    Args:
        episodes: Episodes, or dicts in the same shape.
        judges: A built-in name, a reward model's run, your own as a function or as
            `file.py:name`, or a list of these.
        **settings: The judges' settings, and the `model`, `env` and `max_cost` that they may use.
    """

def optimize(
    *,
    out: str | Path,
    env: EnvGiven = None,
    model: str | Path | None = None,
    prompt: str | Path | None = None,
    method: str | Part | None = None,
    judge: str | Path | Part | Sequence[str | Path | Part] | None = None,
    resume: bool = False,
    thinking: bool | None = ...,
    chat_template_kwargs: Any = ...,
    chat_template: str | Path | None = ...,
    response_template: str | Path | None = ...,
    renderer: str | None = ...,
    device: str = ...,
    dtype: Literal["auto", "float32", "bfloat16"] = ...,
    quantize: Literal["nf4"] | None = ...,
    pack_tokens: int | None = ...,
    cache_gb: float | None = ...,
    image_tiles: int = ...,
    temperature: float = ...,
    top_p: float = ...,
    max_tokens: int | None = ...,
    max_context: int | None = ...,
    stop: Any = ...,
    max_steps: int = ...,
    history: int | Literal["full", "user"] = ...,
    concurrency: int = ...,
    step_timeout: float = ...,
    instructions: str | None = ...,
    guidance: Any = ...,
    seed: int = ...,
    tasks: int = ...,
    samples: int = ...,
    max_cost: float | None = ...,
    compute: Any = ...,
    improve: Literal["prompt", "tools", "both"] = ...,
    score: str | None = ...,
    budget: int = ...,
    validation_tasks: int = ...,
    test_tasks: int = ...,
    judge_model: str | Path | None = ...,
    keep_credentials: bool | None = ...,
    rewrite_tokens: int = ...,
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

def read(
    source: Source,
    *,
    format: str = ...,
    fields: Any = ...,
    skip_bad: bool = ...,
    keep_copies: bool = ...,
    where: Any = ...,
    tool_error: Any = ...,
    not_tool_error: Any = ...,
    **settings: Any,
) -> list[Episode]:
    """Return the episodes of a log in any format that `perstep docs logs` lists.

    Args:
        source: A file, a folder, a run folder, a glob, `-` for standard input, or a list of these.
        **settings: `format`, to override detection; `fields`, a field map as a dict or a TOML
            file's name; `skip_bad`, to skip and count bad records; `keep_copies`, to count an
            episode in each file that holds it; and `where`, one or more conditions such as
            `"steps>20"` that an episode must meet.
    """

def run(
    *,
    env: EnvGiven = None,
    model: str | Path | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    force: bool = False,
    search: str | Part | None = None,
    judge: str | Path | Part | None = None,
    thinking: bool | None = ...,
    chat_template_kwargs: Any = ...,
    chat_template: str | Path | None = ...,
    response_template: str | Path | None = ...,
    renderer: str | None = ...,
    device: str = ...,
    dtype: Literal["auto", "float32", "bfloat16"] = ...,
    quantize: Literal["nf4"] | None = ...,
    pack_tokens: int | None = ...,
    cache_gb: float | None = ...,
    image_tiles: int = ...,
    temperature: float = ...,
    top_p: float = ...,
    max_tokens: int | None = ...,
    max_context: int | None = ...,
    stop: Any = ...,
    max_steps: int = ...,
    history: int | Literal["full", "user"] = ...,
    concurrency: int = ...,
    step_timeout: float = ...,
    instructions: str | None = ...,
    guidance: Any = ...,
    seed: int = ...,
    tasks: int = ...,
    samples: int = ...,
    max_cost: float | None = ...,
    compute: Any = ...,
    **settings: Any,
) -> list[Episode]:
    """Play episodes without learning.

    Args:
        env: A built-in name, `file.py:Name`, a class, or `{"name": ..., **its_settings}`.
        model: A hub name, a model or adapter folder, a run folder, or a server's URL.
        out: A new file for the log. It gets each episode as soon as that ends.
        resume: Play only the episodes that `out` lacks, and those that failed.
        force: Replace `out` if it exists.
        search: Play by this search, and return its trees too; see `perstep docs steering`.
        judge: What steers the search, in place of its own judges.
        **settings: Such as `tasks`, `samples` and `seed`; see `perstep docs reference/settings`.
    """

def steer(
    search: str | Part,
    *,
    judge: str | Path | Part | None = None,
    model: str | Path | None = None,
    thinking: bool | None = ...,
    chat_template_kwargs: Any = ...,
    chat_template: str | Path | None = ...,
    response_template: str | Path | None = ...,
    renderer: str | None = ...,
    device: str = ...,
    dtype: Literal["auto", "float32", "bfloat16"] = ...,
    quantize: Literal["nf4"] | None = ...,
    pack_tokens: int | None = ...,
    cache_gb: float | None = ...,
    image_tiles: int = ...,
    temperature: float = ...,
    top_p: float = ...,
    max_tokens: int | None = ...,
    max_context: int | None = ...,
    stop: Any = ...,
    **settings: Any,
) -> Steering:
    """Return a function from messages, and any tools, to the reply that a search chose.

    It raises `perstep.RefusedError` if a gate holds the reply back, or the budget allows none.

    Args:
        search: A search from `perstep methods`, a recipe file, or a strategy.
        judge: What scores the drafts, in place of the search's own judges.
        model: A hub name, a model or adapter folder, a run folder, or a server's URL.
        **settings: Such as `branches` and `budget_tokens`; see `perstep docs steering`.
    """

def train(
    config: str | Path | None = None,
    *,
    env: EnvGiven = None,
    data: str | Path | None = None,
    model: str | Path | None = None,
    method: str | Part | None = None,
    judge: str | Path | Part | Sequence[str | Path | Part] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    thinking: bool | None = ...,
    chat_template_kwargs: Any = ...,
    chat_template: str | Path | None = ...,
    response_template: str | Path | None = ...,
    renderer: str | None = ...,
    device: str = ...,
    dtype: Literal["auto", "float32", "bfloat16"] = ...,
    quantize: Literal["nf4"] | None = ...,
    pack_tokens: int | None = ...,
    cache_gb: float | None = ...,
    image_tiles: int = ...,
    temperature: float = ...,
    top_p: float = ...,
    max_tokens: int | None = ...,
    max_context: int | None = ...,
    stop: Any = ...,
    max_steps: int = ...,
    history: int | Literal["full", "user"] = ...,
    concurrency: int = ...,
    step_timeout: float = ...,
    instructions: str | None = ...,
    guidance: Any = ...,
    seed: int = ...,
    tasks: int = ...,
    samples: int = ...,
    max_cost: float | None = ...,
    compute: Any = ...,
    updates: int = ...,
    epochs: int = ...,
    minibatches: int = ...,
    lora_rank: int = ...,
    lora_alpha: float = ...,
    lora_targets: Any = ...,
    learning_rate: float | None = ...,
    lr_scheduler: Literal["constant", "linear", "cosine"] = ...,
    warmup_updates: int = ...,
    weight_decay: float = ...,
    adam_beta1: float = ...,
    adam_beta2: float = ...,
    adam_epsilon: float = ...,
    max_grad_norm: float = ...,
    gradient_checkpointing: bool | None = ...,
    eval_episodes: int = ...,
    eval_every: int = ...,
    eval_temperature: float | None = ...,
    checkpoint_every: int = ...,
    keep_checkpoints: int = ...,
    merge: bool = ...,
    report_to: Any = ...,
    eval_data: str | Path | None = ...,
    format: str = ...,
    fields: Any = ...,
    skip_bad: bool = ...,
    keep_copies: bool = ...,
    where: Any = ...,
    tool_error: Any = ...,
    not_tool_error: Any = ...,
    **settings: Any,
) -> Summary:
    """Train in an environment or on a log, and return the held-out results `before` and `after`.

    Args:
        config: A TOML file of settings, which the other arguments override.
        env: A built-in name, `file.py:Name`, a class, or `{"name": ..., **its_settings}`.
        data: A log in any format that `read` takes, to learn from. With `env` too, the
            policy is measured by playing tasks that it has not learned from.
        model: A hub name, a model or adapter folder, or a run folder.
        method: A name from `perstep methods`, a recipe file, or an estimator or a loss as
            `file.py:name`.
        judge: One or more whose scores count as step rewards: a name, `file.py:name`, or the run
            folder of a reward model.
        out: The run folder, which must be new. By default, the next free one under `runs/`.
        resume: Continue the run in `out` from its checkpoint, with its saved settings.
        **settings: Such as `updates` and `seed`; see `perstep docs reference/settings`.
    """
