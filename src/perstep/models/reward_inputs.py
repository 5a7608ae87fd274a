"""What a reward model is asked about a step. Training and scoring both ask here."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal, TypeAlias

from torch import Tensor

from perstep.core.decision import StepPair
from perstep.core.episode import Episode, Tokens, canonical
from perstep.core.errors import InputError, log
from perstep.core.settings import FormatSettings, ModelSettings, Readout, find_reward
from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest, SecondValueRequest, ValueRequest
from perstep.models.encoding import Encoder

_HARDWARE = ModelSettings.model_fields.keys() - FormatSettings.model_fields.keys()
_UNREAD = (0,)  # a value comes before a token, so one more asks for the value after the last


VALUE_SOURCE = "value"
ValueLevel: TypeAlias = Literal["turn", "token"]


class ModelInputs(Encoder):
    """The ids that a model reads: always made from the text, whoever wrote the log.

    A reward model does not see a turn close, which would tell it that a step is the last.
    """

    def __init__(self, engine: Engine) -> None:
        limit = getattr(engine.readout or engine.settings, "max_context", None)
        super().__init__(engine, limit, closed=not engine.readout)
        self._readout = engine.readout

    def of_steps(self, episode: Episode) -> list[Tokens | None]:
        return self.steps(episode, privilege(episode, self._readout))

    def of_pair(self, pair: StepPair) -> list[Tokens]:
        return self.pair(pair, privilege(pair.decision.episode, self._readout))


def privilege(episode: Episode, readout: Readout | None) -> str:
    """Return what a model is told that the policy was not."""
    if not readout or not readout.privileged:
        return ""
    if episode.reference is None:
        log.warning("The reward model expects a reference, and reads episodes that have none.")
        return ""
    return f"Reference, hidden from the assistant: {canonical(episode.reference)}"


def at_end(tokens: Tokens, output: int = 0) -> ValueRequest:
    """Ask for the head's output at a step's last token."""
    return (ValueRequest, SecondValueRequest)[output](sum(tokens.keyed(), ()), _UNREAD)


def at_each(tokens: Tokens) -> ValueRequest:
    """Ask for the head's output at each token of a step."""
    first, *rest = tokens.action
    return ValueRequest((*tokens.keyed()[0], first), (*rest, *_UNREAD))


def likelihood_request(tokens: Tokens) -> ScoreRequest:
    """Ask for the log-prob of each token of a step."""
    return ScoreRequest(*tokens.keyed())


def reference_logprobs(engine: Engine, requests: Sequence[ScoreRequest]) -> Tensor:
    """Return the log-probs under the model that this one began as."""
    if engine.readout and engine.readout.reference:
        return frozen(engine.readout.reference, engine).scorer.logprobs(requests)
    with engine.without_adapter() if engine.readout else engine.at_start():
        return engine.scorer.logprobs(requests)


def readout_of(engine: Engine, *kinds: str) -> Readout:
    """Return a reward model's readout, which must be of one of these kinds."""
    if not engine.readout or engine.readout.kind not in kinds:
        raise InputError(
            f"a stage needs a model of the kind {' or '.join(map(repr, kinds))}: "
            "declare it under [models] in the recipe, and name it in the stage"
        )
    return engine.readout


def open_reward(name: str, like: Engine | ModelSettings) -> Engine:
    """Return the reward model in a folder, or in the run that trained it."""
    if not (folder := find_reward(name)):
        raise InputError(
            f"{name} holds no reward model: give the folder of a finished run that trained one, "
            "such as `perstep train --data LOG --method prm`"
        )
    return frozen(str(folder), like)


def frozen(name: str, like: Engine | ModelSettings) -> Engine:
    """Return another model, on the same device. It is loaded again only if its folder changes."""
    settings = like if isinstance(like, ModelSettings) else like.settings
    hardware = settings.model_dump(include=_HARDWARE)
    written = Path(name).stat().st_mtime_ns if Path(name).exists() else 0
    return _frozen(ModelSettings(**hardware | {"model": name}), written)


@lru_cache(maxsize=8)
def _frozen(settings: ModelSettings, written: int) -> Engine:
    return Engine.load(settings)


def value_request(tokens: Tokens, level: ValueLevel) -> ValueRequest:
    """Ask for the value before a step, or before each of its tokens."""
    action = tokens.action if level == "token" else tokens.action[:1]
    return ValueRequest(tokens.keyed()[0], tuple(action or [0]))  # the last is never read
