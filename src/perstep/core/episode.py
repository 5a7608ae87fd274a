"""The record: an episode, its steps, and the feedback on them."""

import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_serializer,
    model_validator,
)

from perstep.core import media
from perstep.core.media import Patch
from perstep.core.sequences import SharedIds

Message: TypeAlias = dict[str, Any]
"""A chat message in OpenAI's shape: `role`, `content`, and perhaps `tool_calls`."""

Tool: TypeAlias = dict[str, Any]
"""A tool's schema in OpenAI's shape."""

HUMAN = "human"  # the source of a person's feedback
EDIT_SCORE = "edit_score"  # in the meta of a person's feedback: what they thought of their edit
WEIGHT = "weight"  # in the meta of an episode's feedback: its score is this part of the return


def canonical(value: Any) -> str:
    """Return text as it is, and any other JSON value as text that equal values share."""
    if isinstance(value, str):
        return value
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def valid_text(text: str) -> str:
    """Spell out lone surrogates (undecodable bytes), which no file or tokenizer takes."""
    return text.encode(errors="backslashreplace").decode()


def text_of(said: str | Message | Sequence[Message] | None, *, with_data: bool = False) -> str:
    """Return the text of a message or several, with each tool call as `name(arguments)`.

    An image is `[image HASH]`. The base64 of a file or a sound is `[data HASH]`, unless it is
    asked for `with_data`.
    """
    if said is None or isinstance(said, str):
        return said or ""
    if not isinstance(said, dict):
        return "\n".join(text_of(one, with_data=with_data) for one in said)
    content = said.get("content")
    parts = content if isinstance(content, list) else [content]
    lines = [_part_text(part, with_data) for part in parts]
    for call in said.get("tool_calls") or ():
        function = call.get("function", call)
        lines.append(f"{function.get('name')}({canonical(function.get('arguments', ''))})")
    return "\n".join(canonical(line) for line in lines if line not in (None, ""))


def content_of(message: Message) -> str:
    """Return the text of a message without its tool calls."""
    return text_of({"content": message.get("content")})


def _part_text(part: Any, with_data: bool) -> Any:
    if not isinstance(part, dict):
        return part
    if url := media.url_of(part):
        return media.mention(url)
    if "text" in part or with_data:
        return part.get("text", part)
    return media.without_data(canonical(part))


def _message(value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError(f"expected a message such as {{'role': ...}}, got {value!r:.60}")
    calls = value.get("tool_calls") or []
    if not isinstance(calls, list) or not all(
        isinstance(call, dict) and isinstance(call.get("function", call), dict) for call in calls
    ):
        raise ValueError("tool_calls must be a list of {'function': {'name', 'arguments'}}")
    return value


def _action(value: Any) -> Any:
    return value if value is None or isinstance(value, str) else _message(value)


def _observation(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    return [_message(item) for item in (value if isinstance(value, list) else [value])]


def _key(value: Any) -> str | None:
    return None if value is None else canonical(value)


def _nan_is_unknown(value: Any) -> Any:
    is_nan = isinstance(value, float) and math.isnan(value)
    return None if is_nan or value in ("NaN", "nan") else value


CheckedMessage: TypeAlias = Annotated[Message, BeforeValidator(_message)]
Messages: TypeAlias = list[CheckedMessage]
_Key: TypeAlias = Annotated[str | None, BeforeValidator(_key)]
_Score: TypeAlias = Annotated[float | None, BeforeValidator(_nan_is_unknown)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _WithMeta(_Strict):
    meta: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def _knows(cls, key: str, value: Any) -> bool:
        return key in cls.__pydantic_fields__

    @model_validator(mode="before")
    @classmethod
    def _sort_keys(cls, data: Any) -> Any:
        """Move unknown keys to `meta`, and read null as "not given"."""
        if not isinstance(data, dict):
            return data
        extra = {key: value for key, value in data.items() if not cls._knows(key, value)}
        known = {k: v for k, v in data.items() if k not in extra and v is not None}
        if extra and isinstance(meta := known.get("meta", {}), dict):
            if clash := extra.keys() & meta.keys():
                raise ValueError(f"{min(clash)!r} is both a key of its own and a key of meta")
            known["meta"] = meta | extra
        return known


class Feedback(_WithMeta):
    """What one source said about a step or an episode."""

    source: str
    score: _Score = None
    text: str | None = None
    edit: Annotated[str | Message | None, BeforeValidator(_action)] = None
    span: tuple[int, int] | None = None
    target: Literal["action", "observation"] = "action"
    kind: Literal["reward", "value", "label"] = "reward"

    @model_validator(mode="after")
    def _keep_praise_for_the_edit(self) -> Self:
        """A person who edits an action and rates it well means the edit, and never the action."""
        is_edited = self.edit is not None and self.source == HUMAN
        if is_edited and self.score is not None and self.score >= 0:
            self.meta, self.score = self.meta | {EDIT_SCORE: self.score}, None
        return self


class Medium(_Strict):
    """An image or a latent, and the ids that stand for it, counted along context and action.

    `skipped` is how many of its first ids a window has cut off.
    """

    url: str
    start: int = Field(ge=0)
    end: int
    skipped: int = Field(0, ge=0, lt=2**24)


class Tokens(_Strict):
    """The exact ids that an open model read and wrote at one step."""

    context: list[int]
    action: list[int]
    logprobs: list[float] | None = None
    allowed: list[list[int]] | None = None
    advantages: list[float] | None = None
    temperature: float = 1.0
    version: int | None = None
    cut: bool = False
    media: list[Medium] = Field(default_factory=list)

    if not TYPE_CHECKING:

        def __getattribute__(self, name):
            """A context from a log shares the steps' ids, and becomes a list when it is read."""
            value = super().__getattribute__(name)
            if type(value) is SharedIds:
                value = vars(self)[name] = list(value)
            return value

    @field_serializer("context")
    def _as_list(self, context: list[int] | SharedIds) -> list[int]:
        return list(context)

    def length(self, side: str) -> int:
        """Return how many ids "context" or "action" has, without writing them out."""
        return len(vars(self)[side])

    @classmethod
    def of(cls, context: Sequence[int], action: Sequence[int], **others: Any) -> Self:
        """Undo `keyed`."""
        ids, found = [*context, *action], list[Medium]()
        for place, patch in enumerate(ids) if min(ids, default=0) < 0 else ():
            if isinstance(patch, Patch):
                ids[place], last = patch.token, found[-1] if found else None
                goes_on = last and patch.offset == last.skipped + place - last.start
                if last and goes_on and (last.url, last.end) == (patch.url, place):
                    last.end += 1
                else:
                    span = {"start": place, "end": place + 1, "skipped": patch.offset}
                    found.append(Medium(url=patch.url, **span))
        return cls(context=ids[: len(context)], action=ids[len(context) :], media=found, **others)

    def keyed(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the context and the action as the engine takes them, with media as patches."""
        ids = self.context + self.action
        for medium in self.media:
            own = enumerate(ids[medium.start : medium.end], medium.skipped)
            ids[medium.start : medium.end] = (Patch(medium.url, *pair) for pair in own)
        return tuple(ids[: len(self.context)]), tuple(ids[len(self.context) :])

    @model_validator(mode="after")
    def _one_entry_per_token(self) -> Self:
        for name in ("logprobs", "allowed", "advantages"):
            values = getattr(self, name)
            if values is not None and len(values) != len(self.action):
                raise ValueError(f"{len(values)} {name} for {len(self.action)} action tokens")
        return self


class Step(_WithMeta):
    """One decision of a policy, and what came of it."""

    action: Annotated[str | Message | None, BeforeValidator(_action)] = None
    observation: Annotated[str | list[Message] | None, BeforeValidator(_observation)] = None
    state: _Key = None
    reward: float = 0.0
    feedback: list[Feedback] = Field(default_factory=list)
    advantage: _Score = None
    agent: _Key = None
    context: Messages | None = None
    tools: list[Tool] | None = None
    train: bool = True
    continues: bool = False
    tokens: Tokens | None = None

    @classmethod
    def _knows(cls, key: str, value: Any) -> bool:
        is_a_count = key == "tokens" and isinstance(value, int)
        return super()._knows(key, value) and not is_a_count

    @property
    def text(self) -> str:
        """The action as text."""
        return text_of(self.action)


class Parent(_Strict):
    """The episode that this one branched from, and how many of its steps are copies."""

    episode: Annotated[str, BeforeValidator(_key)]
    shared: int = Field(ge=0)


class Episode(_WithMeta):
    """One attempt at a task.

    With `rewards_only`, the environment gave no verdict, and `outcome` is just its last reward.
    """

    id: _Key = None
    task: _Key = None
    group: _Key = None
    env: str | dict[str, Any] | None = None
    seed: int | None = None
    parent: Parent | None = None
    messages: Messages = Field(default_factory=list)
    tools: list[Tool] = Field(default_factory=list)
    steps: list[Step]
    outcome: _Score = None
    success: bool | None = None
    rewards_only: bool = False
    status: Literal["done", "truncated", "open", "failed"] = "done"
    reason: str | None = None
    reference: Any = None
    feedback: list[Feedback] = Field(default_factory=list)

    @model_validator(mode="after")
    def _fill_defaults(self) -> Self:
        if self.group is None:
            self.group = self.task
        if self.success is None:
            self.success = self.implied_success
        if self.shared > len(self.steps):
            raise ValueError(f"parent.shared is {self.shared}, with only {len(self.steps)} steps")
        return self

    @property
    def implied_success(self) -> bool | None:
        """Whether the outcome is 1 or more. Rewards alone must be a final verdict, or a win.

        A verdict is 1, 0 or -1 with no other reward. A win is 1 or more, after nothing but costs.
        Weighted rewards have no natural 1, so they must be a verdict, and from one reward alone.
        """
        if self.outcome is None:
            return None
        rewards = [step.reward for step in self.steps]
        is_verdict = self.outcome in (-1, 0, 1) and not any(rewards)
        if weights := [part.meta[WEIGHT] for part in self.reward_parts]:
            is_alone = [weight for weight in weights if weight] == [1]
            return self.outcome == 1 if is_verdict and is_alone and self.rewards_only else None
        is_win = self.outcome >= 1 and max(rewards, default=0) <= 0
        return self.outcome >= 1 if is_verdict or is_win or not self.rewards_only else None

    @property
    def reward_parts(self) -> list[Feedback]:
        """The score of each reward, before its weight. One of weight 0 is only logged."""
        return [entry for entry in self.feedback if WEIGHT in entry.meta]

    @property
    def shared(self) -> int:
        """How many of the first steps are copies of the parent's."""
        return self.parent.shared if self.parent else 0

    @property
    def own_steps(self) -> list[Step]:
        """The steps that are not copies."""
        return self.steps[self.shared :]

    @property
    def score(self) -> float | None:
        """The return: the steps' rewards plus the outcome. None if it failed or is unknown."""
        if self.status == "failed" or self.outcome is None:
            return None
        return math.fsum([self.outcome, *(step.reward for step in self.steps)])
