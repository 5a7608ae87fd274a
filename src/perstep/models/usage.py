"""What calls to servers have used and cost, and the limit on it.

A call first sets aside the most that it could cost, and waits while that does not fit beside the
calls in flight. So the limit holds at any concurrency. Meters belong to the process, since an
environment may call a model from any thread; only the servers' event loop counts calls on them.
"""

import asyncio
import math
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from perstep.core import media
from perstep.core.console import stderr
from perstep.core.errors import InputError, counted
from perstep.models.ledger import Ledger

_PIECE = re.compile(rb"[A-Za-z]{1,5}|[\x80-\xff]{1,2}| {2,4}|[^ ]")


class StopError(InputError):
    """No later call would fare better, so the whole run ends: a wrong key, or no money left."""


class OverBudgetError(StopError):
    """`max_cost` has no room for what was asked."""


class Usage(NamedTuple):
    input_tokens: int
    output_tokens: int


class Prices(NamedTuple):
    """For a million tokens, in the currency of `max_cost`."""

    input: float
    output: float

    def of(self, usage: Usage) -> float:
        return (usage.input_tokens * self.input + usage.output_tokens * self.output) / 1e6


def step_meta(usage: Usage | None, prices: Prices | None, ending: str | None) -> dict[str, Any]:
    """Return what a step records of a server's answer: its usage if known, and an early end."""
    meta: dict[str, Any] = {}
    if usage:
        meta["usage"] = usage._asdict() | ({"cost": round(prices.of(usage), 12)} if prices else {})
    return meta | ({"finish_reason": ending} if ending in ("length", "content_filter") else {})


def rough_tokens(text: str) -> int:
    """Estimate a text's tokens with no tokenizer at hand, erring on the high side."""
    words, images = media.without_images(text)
    return len(_PIECE.findall(words.encode(errors="replace"))) + images * media.SERVED_TOKENS


@dataclass
class Tally:
    """The calls to one model. A doubtful one may have been billed, but reported no usage."""

    calls: int = 0
    cached: int = 0
    failed: int = 0
    silent: int = 0  # those of `calls` that reported no usage
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    doubtful_cost: float = 0.0

    def count(self, usage: Usage | None, prices: Prices | None) -> None:
        """Add a call that was answered."""
        self.calls += 1
        if not usage:
            self.silent += 1
            return
        self.input_tokens += usage.input_tokens
        self.output_tokens += usage.output_tokens
        if prices:
            self.cost = (self.cost or 0) + prices.of(usage)

    def __str__(self) -> str:
        said = [counted(self.calls, "call")]
        said += [f"{self.cached:,} more from the cache"] * bool(self.cached)
        said += [counted(self.failed, "failed attempt")] * bool(self.failed)
        if self.calls > self.silent:
            said += [f"{self.input_tokens:,} tokens in", f"{self.output_tokens:,} out"]
        said += [] if self.cost is None else [f"cost {money(self.cost)}"]
        said += [f"tokens unknown for {counted(self.silent, 'call')}"] * bool(self.silent)
        if self.doubtful_cost:
            said += [f"and up to {money(self.doubtful_cost)} for calls that reported no usage"]
        return ", ".join(said)


def money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 1 else f"{amount:.6f}".rstrip("0").rstrip(".")


@dataclass(eq=False)
class Call:
    """One attempt. Until it is told otherwise, it is taken to cost the `most` that it could."""

    most: float
    usage: Usage | None = None
    answered: bool = False
    free: bool = False
    reply_limit: int | None = None  # a lower one than it asked for, which is all that fits


@dataclass(eq=False)
class Meter:
    max_cost: float | None = None
    dry_run: bool = False
    tallies: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    stop: StopError | None = None
    in_flight: set[Call] = field(default_factory=set)
    landed: asyncio.Event = field(default_factory=asyncio.Event)
    earlier: float = 0.0  # what the run's earlier starts spent
    ledger: Ledger = field(default_factory=Ledger)
    path: Path | None = None
    _saving: Lock = field(default_factory=Lock)

    @property
    def spent(self) -> float:
        tallies = list(self.tallies.values())
        return self.earlier + sum((t.cost or 0) + t.doubtful_cost for t in tallies)

    @property
    def committed(self) -> float:
        return self.spent + sum(call.most for call in list(self.in_flight))

    @property
    def left(self) -> float:
        return math.inf if self.max_cost is None else self.max_cost - self.committed

    def refusal(self, why: str) -> StopError:
        before = f" ({money(self.earlier)} of it before resuming)" if self.earlier else ""
        return OverBudgetError(
            f"stopped before max_cost = {self.max_cost:g}: {money(self.spent)} is spent{before}, "
            f"and {why}. To go on, raise it."
        )

    def save(self) -> None:
        with self._saving:
            if self.path and not self.dry_run and (self.committed or self.ledger.spent):
                self.ledger.max_cost, self.ledger.spent = self.max_cost, self.committed
                try:
                    self.ledger.write(self.path)
                except OSError as error:
                    raise StopError(f"cannot write {self.path}: {error.strerror}") from error

    def settle(self, model: str, prices: Prices | None, call: Call) -> None:
        tally = self.tallies[model]
        if call.answered:
            tally.count(call.usage, prices)
        else:
            tally.failed += 1
        if not (call.usage or call.free):
            tally.doubtful_cost += call.most
        self.in_flight.discard(call)
        self.landed.set()
        with suppress(StopError):  # the file still has the most that the call could cost
            self.save()


_meters: list[Meter] = []


@contextmanager
def metered(
    max_cost: float | None = None,
    *,
    dry_run: bool = False,
    ledger: Path | None = None,
    resume: bool = False,
) -> Iterator[Meter]:
    """Total the servers' tokens and cost within this block, and stop it before `max_cost`.

    In a dry run nothing is sent: each call is estimated, and gets an empty reply. The file
    `ledger` keeps the total and the limit, from which `resume` goes on.
    """
    meter, is_outermost = Meter(max_cost, dry_run, path=ledger), not _meters
    if ledger and resume:
        meter.ledger = saved = Ledger.read(ledger)
        meter.earlier = saved.spent
        meter.max_cost = saved.max_cost if max_cost is None else max_cost
    elif ledger:
        ledger.unlink(missing_ok=True)
    _meters.append(meter)
    try:
        yield meter
    finally:
        _meters.remove(meter)
        for model, tally in list(meter.tallies.items()) if is_outermost or dry_run else ():
            how = " would take, if every reply is as long as allowed, about" if dry_run else ":"
            stderr.print(f"{model}{how} {tally}")


@asynccontextmanager
async def spend(
    model: str, prices: Prices | None, most: Usage | None, *, may_shorten: bool = False
) -> AsyncIterator[Call]:
    """Wait until a call that uses at `most` this much fits every limit, and count it afterwards.

    If it does not fit even alone, and the caller `may_shorten` the reply, it gets a `reply_limit`.
    """
    meters = list(_meters)
    call = Call(prices.of(most) if prices and most else 0.0)
    prompt = prices.of(Usage(most.input_tokens, 0)) if prices and most else 0.0
    require_prices(model, prices)
    if most is None and _is_limited():
        raise StopError(f"max_cost cannot bound a request to {model} that has no max_tokens")
    while not is_dry_run() and (full := next((m for m in meters if m.left < call.most), None)):
        if full.in_flight:
            full.landed.clear()
            await full.landed.wait()
            continue
        tally = full.tallies.get(model, Tally())
        usual = max(1, tally.output_tokens // max(1, tally.calls))
        each = prices.of(Usage(0, 1)) if prices and may_shorten else 0
        if not each or (room := int((full.left - prompt) / each)) < usual:
            raise full.refusal(f"the next call could cost {money(call.most)}")
        call.reply_limit, call.most = room, min(full.left, prompt + room * each)
    try:
        call.free = True
        for meter in meters:
            meter.in_flight.add(call)
            meter.ledger.dearest_prompt = max(meter.ledger.dearest_prompt, prompt)
            meter.save()
        call.free = False
        yield call
    finally:
        for meter in [m for m in meters if m.dry_run] or meters:
            meter.settle(model, prices, call)
        for meter in meters:
            meter.in_flight.discard(call)


@contextmanager
def wave(wanted: int) -> Iterator[int]:
    """Yield how many of `wanted` episodes every limit is likely to finish. Play those within."""
    before = {meter: meter.spent for meter in _meters if meter.max_cost is not None}
    for meter in before:
        if not (wanted := min(wanted, meter.ledger.wave((meter.max_cost or 0) - meter.spent))):
            raise meter.refusal(f"an episode costs about {money(meter.ledger.episode_cost)}")
    yield wanted
    for meter, spent in before.items():
        meter.ledger.episodes += wanted
        meter.ledger.episodes_cost += meter.spent - spent
        meter.save()


def cut_short() -> StopError:
    """Return the error for a reply that ran into its call's `reply_limit`."""
    return min(_meters, key=lambda meter: meter.left).refusal("the rest paid for no whole reply")


def require_prices(model: str, prices: Prices | None) -> None:
    if prices is None and _is_limited():
        raise StopError(
            f"max_cost needs the prices of {model}, for a million tokens: end its URL with "
            f"#{model},input_price=X,output_price=Y (0 if it is free)"
        )


def is_dry_run() -> bool:
    return any(meter.dry_run for meter in _meters)


def count_cached(model: str) -> None:
    for meter in _meters:
        meter.tallies[model].cached += 1


def note_stop(error: StopError) -> None:
    """Remember a reason to stop, which an environment or an agent may be about to swallow."""
    for meter in _meters:
        meter.stop = error


def raise_if_stopped() -> None:
    for meter in _meters:
        if meter.stop:
            raise meter.stop


def _is_limited() -> bool:
    return any(meter.max_cost is not None for meter in _meters)
