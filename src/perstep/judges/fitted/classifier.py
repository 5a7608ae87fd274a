"""Other people's reward models, each read through its own tokenizer."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

from jinja2 import TemplateError
from scipy.special import softmax

from perstep.core.console import progress
from perstep.core.decision import Decision, decisions
from perstep.core.episode import Episode, Feedback, Message, text_of
from perstep.core.errors import InputError, log, unknown
from perstep.core.loading import Location
from perstep.engine.classifier import Classifier
from perstep.engine.shortening import shortened
from perstep.judges.finding import Found
from perstep.judges.gaps import unscored

_load = lru_cache(maxsize=2)(Classifier)


def classifier(
    episodes: list[Episode],
    *,
    classifier_model: Location,
    good_label: str | None = None,
    separator: str = "\n",
    device: str = "auto",
) -> Iterator[Found]:
    """Score the conversation up to the end of each step: the model's one logit, or 2 P(good) - 1.

    `good_label` is by default the model's last. A model that labels tokens is read at the last
    token of the `separator` that follows the step, which is found by position.
    """
    model = _load(str(classifier_model), device)
    if good_label is not None and good_label not in model.labels:
        raise unknown("label", good_label, model.labels)
    good = model.labels.index(good_label) if good_label else -1
    asked = [decision for episode in episodes for decision in decisions(episode)]
    windowed, too_long = 0, []
    with progress("classifier: steps", len(asked)) as advance:
        for decision in asked:
            inputs, left_out = _fitting(decision, model, separator)
            if inputs:
                score = _score(model.logits(inputs), good)
                meta = {"messages_left_out": left_out} if left_out else {}
                windowed += bool(left_out)
                yield decision.step, Feedback(source="", score=score, meta=meta)
            else:
                too_long.append(decision.step)
            advance()
    room = f"the model reads {model.room} tokens"
    if windowed:
        log.warning("classifier: %s, so %d steps lost their oldest messages.", room, windowed)
    yield from unscored(too_long, "classifier", f"{room}, and they are too long even alone")


def _score(logits: Sequence[float], good: int) -> float:
    return logits[0] if len(logits) == 1 else 2 * float(softmax(logits)[good]) - 1


def _fitting(
    decision: Decision, model: Classifier, separator: str
) -> tuple[dict[str, Any] | None, int]:
    """Return inputs that fit, and how many messages that took: the oldest turns, then the task."""
    prompt = _as_text(decision.prompt)
    turns = [i for i, message in enumerate(prompt) if message["role"] == "assistant"]
    task = prompt[: turns[0]] if turns else prompt
    for kept in [*(task + prompt[i:] for i in turns), task, task[-1:], []]:
        inputs = _encoded(kept, decision, model, separator)
        if len(inputs["input_ids"]) <= model.room:
            return inputs, len(prompt) - len(kept)
    return None, len(prompt)


def _encoded(
    prompt: list[Message], decision: Decision, model: Classifier, separator: str
) -> dict[str, Any]:
    tokenizer, reply = model.tokenizer, text_of(decision.reply())
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    bounded = partial(shortened, encode=encode, room=model.room)
    if model.per_token:  # each part is encoded alone, as TRL's step trainer does
        steps = decision.episode.steps[: decision.place + 1]
        first = max(i for i, step in enumerate(steps) if not i or not step.continues)
        parts = [text_of(prompt), *(text for s in steps[first:] for text in (s.text, separator))]
        ids = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        for part in parts:
            ids += encode(bounded(part))
        return {"input_ids": ids}
    if not tokenizer.chat_template:
        texts = [*filter(None, [text_of(prompt)]), reply]
        return dict(tokenizer(*map(bounded, texts), verbose=False))
    try:
        chat = [*prompt, {"role": "assistant", "content": reply}]
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    except TemplateError as error:
        raise InputError(f"the reward model's template refused an episode: {error}") from error
    return {"input_ids": encode(bounded(text))}


def _as_text(messages: Sequence[Message]) -> list[Message]:
    """Return turns that any template takes: calls are written out, and results are a user's."""
    plain: list[Message] = []
    for message in messages:
        role = message["role"] if message.get("role") in ("system", "assistant") else "user"
        before = [plain.pop()["content"]] if plain and plain[-1]["role"] == role else []
        plain.append({"role": role, "content": "\n".join([*before, text_of(message)])})
    return plain
