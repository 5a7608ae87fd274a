"""One model with its sampler and its scorer."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn

from perstep.core.errors import InputError, needs_extras
from perstep.core.settings import ModelSettings, Readout, TrainSettings
from perstep.engine import layers, loading, memory, targets
from perstep.engine.cache import PagedCache
from perstep.engine.flat_cache import FlatCache
from perstep.engine.hardware import choose_device, choose_dtype, keep_freed_memory
from perstep.engine.head import ValueHead
from perstep.engine.lora import Lora, make_trainable
from perstep.engine.network import Network
from perstep.engine.optimiser import Optimiser
from perstep.engine.scheduler import Sampler
from perstep.engine.scoring import PACK, Scorer


class Engine:
    """A model that samples and scores. `version` counts the changes to its weights."""

    def __init__(self, network: Network, tokenizer: Any, settings: ModelSettings) -> None:
        self.network = network
        self._tokenizer = tokenizer
        self.settings = settings
        self.readout: Readout | None = None  # of a reward model
        self.version = 0
        self.scorer, self.sampler = self._halves()
        self.weights = self._trainable()
        if self.weights:
            memory.note_learning(network.model)
        self._start = {name: w.detach().to("cpu", copy=True) for name, w in self.weights.items()}
        self.average: dict[str, Tensor] = {}  # of past weights; until `follow`, those at the start
        self._swap: object = None  # new for each block in which other weights stand in

    @classmethod
    def load(
        cls,
        settings: ModelSettings,
        lora_rank: int | None = None,
        seed: int = 0,
        gradient_checkpointing: bool | None = None,
        readout: Readout | None = None,
        place: layers.Place = layers.speed_up,
    ) -> "Engine":
        """Load a model: frozen, or given a `lora_rank` trainable. Rank 0 trains every weight.

        The settings of a training run also give a new adapter its alpha and its targets.
        With a `readout` it is to learn as a reward model. A frozen one brings its own.
        `place` puts it on the device.
        """
        device = choose_device(settings.device)
        dtype = choose_dtype(settings.dtype, device)
        lora = None if lora_rank is None else Lora.of(settings, lora_rank)
        if loading.is_pipeline(settings.model):
            if readout or place is not layers.speed_up:
                raise InputError("a diffusion model can be neither a reward model nor sharded")
            with needs_extras():
                from perstep.engine.diffusion.core import DiffusionEngine
            return DiffusionEngine.opened(
                settings, device, dtype, lora, seed, gradient_checkpointing
            )
        if lora and lora.rank and lora.targets and (empty := loading.skeleton(settings.model)):
            targets.of_language_model(empty, lora.targets)  # refuses a name before the long load
        # Weights that learn stay in float32: bfloat16 would round most updates away.
        kept = torch.float32 if lora_rank == 0 else dtype
        options = loading.quantised(dtype, device, lora_rank) if settings.quantize else {}
        model, tokenizer = loading.load(settings.model, kept, **options)
        gets_adapter = bool(lora_rank) and not isinstance(model, PeftModel)
        if lora:
            model = make_trainable(model, lora, seed)
        place(model, device)
        if device.type == "cpu" and lora_rank is not None:
            keep_freed_memory()
        engine = cls(Network(model, dtype, settings.image_tiles), tokenizer, settings)
        engine.scorer = Scorer(engine.network, settings.pack_tokens, gradient_checkpointing)
        if readout or lora_rank is None:
            engine._take_readout(readout, gets_adapter)
        return engine

    def save(self, folder: Path) -> None:
        """Write the model as stock libraries keep it, with a reward model's head and readout."""
        self._write(folder)
        if self.readout:
            loading.save_readout(self.readout, self.network.value_head, folder)

    def merge(self, adapter: Path, folder: Path) -> None:
        """Write a whole model with an adapter added in: as float32, which keeps small changes."""
        model, tokenizer = loading.load(str(adapter), torch.float32)
        loading.save(model.merge_and_unload(), tokenizer, folder)

    def make_optimiser(self, settings: TrainSettings) -> Optimiser:
        return Optimiser(self, settings)

    def whole_weights(self) -> dict[str, Tensor]:
        """Return the weights that learn, on the CPU, for another engine to `take`."""
        return {name: weight.detach().cpu() for name, weight in self.weights.items()}

    @property
    def has_words(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Any:
        if not self.has_words:
            raise InputError(
                f"a part of this run reads or writes text, which {self.settings.model} cannot. "
                "For a judge, name another model with --set judge_model=MODEL."
            )
        return self._tokenizer

    @property
    def computed(self) -> int:
        """How many tokens have gone through the model."""
        return self.sampler.cache.computed + self.scorer.computed

    @property
    def stamp(self) -> tuple[object, ...]:
        """Differs whenever the weights do, even within one version."""
        return self.version, self._swap, sum(weight._version for weight in self.weights.values())

    def room(self, max_context: int | None = None) -> int:
        """Return how many tokens a sequence may have: the model's own limit, or this if lower."""
        own = getattr(self.network.config, "max_position_embeddings", None)
        return min(max_context or sys.maxsize, own or sys.maxsize)

    def set_version(self, version: int) -> None:
        """Note that the weights have changed, which makes everything cached stale."""
        self.version = version
        self.sampler.reset()

    @torch.no_grad()
    def take(self, weights: Mapping[str, Tensor], version: int) -> None:
        """Take up other values of the weights that learn."""
        for name, weight in self.weights.items():
            weight.copy_(weights[name])
        self.set_version(version)

    def restart(self) -> None:
        """Take up the weights as they were loaded again."""
        self.take(self._start, self.version + 1)
        self.average = {}

    def at_start(self) -> AbstractContextManager[None]:
        """Score with the weights as they were loaded."""
        return self._swapped(self._start)

    def on_average(self) -> AbstractContextManager[None]:
        """Score with the moving average of the weights."""
        return self._swapped(self.average or self._start)

    def follow(self, rate: float) -> None:
        """Move the average this share of the way to the present weights."""
        past = (self.average or self._start).items()
        self.average = {name: w.lerp(self.weights[name].detach().cpu(), rate) for name, w in past}

    def without_adapter(self) -> AbstractContextManager[None]:
        """Score with the model under the LoRA adapter."""
        weights = self.network.model.named_parameters()
        return self._swapped({name: 0 * w.detach() for name, w in weights if "lora_B" in name})

    def _halves(self) -> tuple[Scorer, Sampler]:
        network, size = self.network, self.settings.pack_tokens
        kind = FlatCache if network.obstacle else PagedCache
        return Scorer(network, size), Sampler(kind(network, self.settings.cache_gb, size or PACK))

    @contextmanager
    def _swapped(self, others: Mapping[str, Tensor]) -> Iterator[None]:
        own = self._exchange(others)
        before, self._swap = self._swap, object()
        try:
            yield
        finally:
            self._swap = before
            self._exchange(own)

    def _exchange(self, others: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Put other values in the place of some weights, and return those that they had."""
        weights = dict(self.network.model.named_parameters())
        moved = {name: other.to(weights[name].device) for name, other in others.items()}
        before = {name: weights[name].data for name in others}
        for name, other in moved.items():
            weights[name].data = other
        return before

    def _trainable(self) -> dict[str, nn.Parameter]:
        return {name: w for name, w in self.network.model.named_parameters() if w.requires_grad}

    def _write(self, folder: Path, tensors: dict[str, Tensor] | None = None) -> None:
        loading.save(self.network.model, self.tokenizer, folder, tensors)

    def _take_readout(self, wanted: Readout | None, gets_adapter: bool) -> None:
        """A reward model of the wanted kind goes on with its head and its reference."""
        name, width = self.settings.model, self.network.value_head.moments.shape[1]
        saved, head = loading.load_readout(name, width) or (None, self.network.value_head)
        if wanted:
            reference = None if gets_adapter else loading.locate(name)
            if not saved or (saved.kind, saved.heads) != (wanted.kind, wanted.heads):
                head = ValueHead(width, wanted.heads)
            elif saved.reference or isinstance(self.network.model, PeftModel):
                reference = saved.reference
            saved = wanted.model_copy(update={"reference": reference})
        self.readout, self.network.value_head = saved, head.to(self.network.device)
