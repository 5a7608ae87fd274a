"""A vLLM server that a training run starts for itself, on the GPU of its learner."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import NamedTemporaryFile
from threading import RLock

import torch
from rich.text import Text

from perstep.core.console import printable, stderr
from perstep.core.errors import InputError, log
from perstep.core.files import remove
from perstep.core.settings import TrainSettings
from perstep.engine.core import Engine
from perstep.models.served import Publisher, tell
from perstep.models.server import vllm_command
from perstep.models.server.replica import Published, Replica
from perstep.models.server.sampler_client import SamplerClient
from perstep.models.server.sampling import sampler_of
from perstep.models.server.vllm_process import VllmProcess

HOTTEST = 2.0  # vLLM refuses a higher temperature
LEAST_CONTEXT = 16_384  # below which "auto" prefers the engine, which needs no second model


def is_wanted(engine: Engine, settings: TrainSettings) -> bool:
    """Say whether a run starts vLLM. Raise if it is asked to, and cannot."""
    compute = settings.compute
    reads_text = engine.has_words and not engine.network.vision
    if compute.vllm == "auto":
        is_plain = reads_text and not (settings.quantize or compute.sampler or compute.processes)
        is_cool = max(settings.temperature, settings.eval_temperature or 0) <= HOTTEST
        is_whole = settings.top_p == 1  # or its log-probs are those of the narrowed distribution
        suits = is_plain and is_cool and is_whole
        return suits and _is_on_gpu(engine) and vllm_command.is_installed()
    if compute.vllm and not reads_text:
        raise InputError("compute.vllm is for models that read and write text alone")
    if compute.vllm is True and not vllm_command.is_installed():
        raise InputError(
            "vLLM is not installed here. Install it in an environment of its own, "
            "and give that folder as compute.vllm"
        )
    return bool(compute.vllm)


class OwnVllm:
    """Starts when it is first needed, by which time the run has its folder.

    If sampling and learning take turns, it sleeps between batches, which frees its GPU memory.
    """

    def __init__(
        self, engine: Engine, settings: TrainSettings, scratch: Path, log: Path, takes_turns: bool
    ) -> None:
        self._engine, self._settings, self._scratch, self._log = engine, settings, scratch, log
        self._sleeps = takes_turns and _is_on_gpu(engine) and not settings.compute.vllm_memory
        self._stack, self._lock = ExitStack(), RLock()
        self._batches, self._is_asleep = 0, False

    @property
    def replica(self) -> Replica:
        assert self._started
        return self._started[0]

    def publish(self) -> Published:
        assert self._started
        return self._started[1]()

    @contextmanager
    def sampling(self) -> Iterator[bool]:
        """Keep it awake within the block. Yield False if the engine has to sample instead."""
        with self._lock:
            is_running = bool(self._started)
            if self._is_asleep:
                torch.cuda.empty_cache()
                tell([self.replica.server.wake()], "vLLM did not wake", f"See {self._log}.")
                self._is_asleep = False
            self._batches += 1
        try:
            yield is_running
        finally:
            with self._lock:
                self._batches -= 1
        with self._lock:
            if is_running and self._sleeps and not self._batches:
                tell([self.replica.server.sleep()], "vLLM did not sleep", f"See {self._log}.")
                self._is_asleep = True

    def close(self) -> None:
        self._stack.close()

    @cached_property
    def _started(self) -> tuple[Replica, Publisher] | None:
        stderr.print(f"Starting vLLM to sample, with its output in {self._log}")
        try:
            return self._start()
        except InputError as error:
            self.close()
            if self._settings.compute.vllm != "auto":
                raise InputError(
                    f"vLLM did not start: {error}\nIts output is in {self._copy_of_log()}"
                ) from error
            log.warning(
                "vLLM did not start, so perstep samples by itself: %s\nIts output is in %s. "
                "Set compute.vllm=false to skip it.",
                error,
                self._log,
            )
            return None

    def _start(self) -> tuple[Replica, Publisher]:
        engine, settings = self._engine, self._settings
        command = vllm_command.command(engine, settings, self._sleeps)
        variables = vllm_command.variables(engine, settings)
        process = VllmProcess(command, variables, self._log, make_room=torch.cuda.empty_cache)
        self._stack.callback(remove, self._scratch)
        self._stack.callback(process.close)
        with stderr.status("vLLM") as status:
            process.start(lambda line: status.update(Text(printable(line), no_wrap=True)))
        client = SamplerClient.of_process(process)
        self._stack.callback(client.close)
        replica = Replica(sampler_of(client))
        self._check_context(client.max_context)
        publisher = Publisher(engine, [replica], self._scratch, "It may not support this model.")
        publisher()
        return replica, publisher

    def _check_context(self, fits: int | None) -> None:
        wanted = self._engine.room(self._settings.max_context)
        if not fits or fits >= wanted:
            return
        if self._settings.compute.vllm == "auto" and fits < LEAST_CONTEXT:
            raise InputError(f"its share of the GPU holds a context of only {fits:,} tokens")
        log.warning(
            "vLLM holds %d tokens of context, so longer episodes are cut. "
            "For more, raise compute.vllm_memory.",
            fits,
        )

    def _copy_of_log(self) -> str:
        """A run that made nothing leaves its folder empty, so that the name stays free."""
        with NamedTemporaryFile(prefix="perstep-vllm-", suffix=".log", delete=False) as copy:
            return shutil.copyfile(self._log, copy.name)


def _is_on_gpu(engine: Engine) -> bool:
    return engine.network.device.type == "cuda"
