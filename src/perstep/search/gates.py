"""Strategies that decide whether a reply is sent. One that is held back is never executed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain, pairwise, repeat
from typing import Annotated, Literal, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field

from perstep.core.decision import decisions
from perstep.core.episode import Episode, text_of
from perstep.core.errors import InputError
from perstep.core.loading import Location
from perstep.core.protocols import ContextOverflowError, ModelError
from perstep.core.settings import Count
from perstep.core.steps import calls
from perstep.engine.budget import OutOfBudgetError
from perstep.envs.hooks import Hook, loaded
from perstep.judges.llm.options import several
from perstep.judges.loops import loops
from perstep.rollout.play import RefusedError
from perstep.search.core import Search
from perstep.search.costs import forecast, forecaster, usages
from perstep.search.moves import Rounds, finish
from perstep.search.objections import AGAIN, Fault, advice, doubts, through_edit
from perstep.search.person import Review, at_terminal, require_terminal, reviewed


def _widening(gaps: Sequence[int]) -> Sequence[int]:
    if not gaps or any(later < gap for gap, later in pairwise(gaps)):
        raise ValueError("give one gap or more, none smaller than the one before")
    return gaps


Gaps: TypeAlias = Annotated[Sequence[Count], BeforeValidator(several), AfterValidator(_widening)]


async def block(search: Search, *, rounds: Rounds = 2, threshold: float = 0.0) -> Episode:
    """Send the first reply that every judge passes, or else refuse. A lost verdict is no pass."""
    told = None
    with _failing_closed(search):
        for _ in range(rounds + 1):
            [draft] = await search.propose(search.root, steps=None, advice=told)
            if not (found := await doubts(search, draft, threshold)):
                return draft
            told = advice(search, draft, found, AGAIN)
    why = "a judge objected" if found[0].is_stated else "a judge gave no verdict"
    raise RefusedError(f"blocked: {why} ({found[0].source})")


async def stop(
    search: Search,
    *,
    repeats: Annotated[int, Field(ge=2)] = 3,
    token_limit: Count | None = None,
    turns_ahead: Count = 3,
    past_log: Location | None = None,
) -> Episode:
    """Refuse to go on once the last step closed a loop, or the forecast passes `token_limit`.

    That looks `turns_ahead`, or with `past_log` to the end, by how that log's episodes went on.
    """
    if past_log and not token_limit:
        raise InputError("past_log only forecasts tokens: set a token_limit to hold them to")
    root = search.root
    with _failing_closed(search):
        if any(step is root.steps[-1] for step, _ in loops([root], repeats=repeats)):
            raise RefusedError(f"stopped: the same action had the same result {repeats} times")
        total = forecaster(past_log)(root) if past_log else forecast(usages(root), turns_ahead)
        if token_limit and total > token_limit:
            raise RefusedError(f"stopped: a forecast of {total:,.0f} tokens is over token_limit")
        return await finish(search, root)


async def review(
    search: Search,
    *,
    reviewer: Hook | None = None,
    review_gaps: Gaps = (1,),
    after_edit: Literal["send", "continue"] = "send",
    rounds: Rounds = 5,
) -> Episode:
    """On the turns that are due, send only what a person approved or wrote.

    With `continue`, the model writes on from the end of an edit, and the person sees the result.
    """
    root, told, start = search.root, None, ""
    if reviewer is None:
        require_terminal()
    ask = loaded(reviewer or at_terminal, "reviewer")
    with _failing_closed(search):
        if not is_due(len(root.steps) + 1, review_gaps):
            return await finish(search, root)
        for _ in range(rounds + 1):
            [draft] = await search.propose(root, steps=None, advice=told, start=start)
            turn = list(decisions(draft))[-1]
            said = await reviewed(ask, turn.prompt, reply := turn.reply())
            turn.step.feedback.append(said.feedback)
            if said.stop:
                raise RefusedError("stopped by the reviewer")
            if said.is_approval:
                return draft
            if said.edit is None:
                fault = Fault(None, "reviewer", None, said.comment or "")
                told, start = advice(search, draft, [fault], AGAIN), ""
            elif after_edit == "continue" and isinstance(said.edit, str) and not calls(reply):
                start = through_edit(text_of(reply), said.edit)
            else:
                edited = await search.put(root, said.edit)
                edited.steps[-1].feedback.append(Review(approve=True).feedback)
                return edited
    raise RefusedError(f"blocked: the reviewer approved none of {rounds + 1} drafts")


def is_due(turn: int, gaps: Sequence[int]) -> bool:
    """Say whether a turn, counted from 1, ends one of the gaps. The last gap repeats."""
    return next(end for end in accumulate(chain(gaps, repeat(gaps[-1]))) if end >= turn) == turn


@contextmanager
def _failing_closed(search: Search) -> Iterator[None]:
    """Other searches send their best draft when they are cut short. A gate must send none."""
    if search.executes:
        raise InputError('a gate holds a reply before it is executed, and so needs level = "reply"')
    try:
        yield
    except (OutOfBudgetError, ContextOverflowError, ModelError) as error:
        if all(node.status == "open" for node in search.nodes):
            raise
        raise RefusedError(f"blocked: cut short before a reply passed: {error}") from error
