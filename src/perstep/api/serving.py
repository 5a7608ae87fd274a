"""Serving a model to other programs, and recording what they do with it."""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from pydantic import Field

from perstep.api.steering import Steering
from perstep.config.trained import as_trained, trained_with
from perstep.core import threads
from perstep.core.errors import InputError, log, needs_extras
from perstep.core.outputs import claim
from perstep.core.settings import ModelSettings, PolicySettings
from perstep.models.server import is_server
from perstep.models.usage import metered, require_prices
from perstep.serve import hosts
from perstep.serve.endpoint import Backend, Server
from perstep.serve.journal import Journal
from perstep.serve.local import Local
from perstep.serve.recorder import Recorder

PORT = 7879


class ServeSettings(PolicySettings, ModelSettings):
    """The settings of `perstep serve`. A request's own temperature and max_tokens come first."""

    idle_seconds: float = Field(1800.0, gt=0)
    max_cost: float | None = Field(None, ge=0)


def serve(
    given: dict[str, Any],
    out: Path | None,
    host: str,
    port: int | None,
    ready: Callable[[Server], None],
) -> int:
    """Answer until Ctrl-C, SIGTERM or the server's `should_exit`. Return the number of episodes."""
    steering, token = None, hosts.token_for(host)
    if given.keys() & {"search", "judge"}:
        steering, settings = Steering.opened(ServeSettings, given)
    else:
        settings = ServeSettings.checked(
            as_trained(given.get("model"), ServeSettings, given) | given
        )
    owning = claim(out, appends=True) if out else nullcontext()  # the journal refuses an old log
    with owning, hosts.listen(host, port, PORT) as listener:
        journal = Journal(out)
        recorder = Recorder(journal)
        try:
            if journal.is_recovered:
                log.warning("The last server of %s did not finish. Its episodes go on.", out)
            with metered(
                settings.max_cost, ledger=journal.ledger, resume=journal.is_recovered
            ) as meter:
                backend = _backend(settings, steering, recorder, meter.max_cost is not None)
                server = Server(backend, listener, host, token)
                with _signals_stop(server):
                    ready(server)
                    threads.run(_listen(server, journal, settings.idle_seconds), patience=3600)
        finally:
            count = journal.close()
    if recorder.ambiguous:
        log.warning(
            "%d requests fitted several conversations, and joined none.", recorder.ambiguous
        )
    return count


def _backend(
    settings: ServeSettings, steering: Steering | None, recorder: Recorder, has_budget: bool
) -> Backend:
    if steering:
        if server := getattr(steering.policy, "server", None):
            require_prices(server.model, server.options.prices)
        return Local(steering, server.model if server else settings.model, recorder, settings.stop)
    if is_server(settings.model):
        return _proxy(settings, recorder, has_budget)
    return _local(settings, recorder)


def _proxy(settings: ServeSettings, recorder: Recorder, has_budget: bool) -> Backend:
    from perstep.serve.proxy import Proxy

    if unused := settings.model_fields_set - {"model", "idle_seconds", "max_cost", "max_tokens"}:
        raise InputError(f"setting {min(unused)} is for a local model, not for a server")
    return Proxy(settings.model, recorder, settings, has_budget)


def _local(settings: ServeSettings, recorder: Recorder) -> Backend:
    with needs_extras():
        from perstep.engine.core import Engine
        from perstep.models.local import LocalModel
    if asked := trained_with(settings.model).get("instructions"):
        log.warning("The model was trained under %r: end each system prompt with that.", asked)
    policy = LocalModel(Engine.load(settings), settings, rounds=False)
    return Local(policy, settings.model, recorder, settings.stop)


async def _listen(server: Server, journal: Journal, idle_seconds: float) -> None:
    listening = asyncio.create_task(server.listen())
    try:
        while not (listening.done() or journal.fault):
            await asyncio.wait([listening], timeout=1)
            journal.write_idle(idle_seconds)
    finally:
        server.should_exit = True
        await listening


@contextmanager
def _signals_stop(server: Server) -> Iterator[None]:
    """Let requests finish at the first signal, but not at a second."""

    def stop(*_: object) -> None:
        server.force_exit, server.should_exit = server.should_exit, True

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if is_main else []
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
