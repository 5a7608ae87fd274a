"""Forward passes through a stock `transformers` model: over a tree, or over plain rows."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from perstep.core.errors import InputError, log
from perstep.engine import attention, flex, support, vision, wrappers
from perstep.engine.head import ValueHead
from perstep.engine.logits import Logits, select
from perstep.engine.tree import Run, Tree


class Network:
    """A causal language model, perhaps under PEFT, and the path that is exact for it."""

    def __init__(self, model: Any, dtype: torch.dtype | None = None, image_tiles: int = 1) -> None:
        """`dtype` is what it computes in, where that is not what its weights are kept in."""
        self.model = model.eval()  # for good: dropout would make log-probs random
        self._stock = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.config = self._stock.config.get_text_config()
        self.device: torch.device = self._stock.device
        self.dtype: torch.dtype = dtype or self._stock.dtype
        self._autocast = partial(
            torch.autocast, self.device.type, torch.bfloat16, self.dtype != self._stock.dtype
        )
        self.vision, self._decoder = None, self._stock.base_model
        if vision.sees(self._stock.config):
            self.vision = vision.Vision(self._stock, vision.processor_of(self._stock), image_tiles)
            self._decoder = self._decoder.text_model
        self._text_model = wrappers.text_model(self._stock)
        width = self._stock.get_output_embeddings().weight.shape[1]
        self.value_head = ValueHead(width).to(self.device)
        self.stable_length = support.stable_length(self.config)
        self.obstacle = support.obstacle(self._stock.config) or self._switch_to_tree()
        if self.obstacle:
            log.warning(f"This model takes the slower flat path, because {self.obstacle}.")

    @cached_property
    def has_flex(self) -> bool:
        """Found out when first needed, since the trial compiles kernels."""
        is_cuda = self.device.type == "cuda"
        return is_cuda and attention.flex_agrees(self.config, self.dtype, self.device)

    def hidden(
        self, tree: Tree, runs: Sequence[Run], store: attention.Store | None = None
    ) -> Tensor:
        """Return the last hidden state of each slot of `runs`. `store` holds the earlier slots.

        The sampler, which runs in inference mode, has a tree of another layout than flex needs.
        """
        slots = slice(runs[0].path[-runs[0].new], runs[-1].path[-1] + 1)
        is_long = slots.stop - slots.start >= flex.LEAST
        is_fused = is_long and not torch.is_inference_mode_enabled() and self.has_flex
        with self._autocast():
            output = self._decoder(
                **self._inputs([tree.tokens[slots]]),
                position_ids=torch.tensor([tree.depths[slots]], device=self.device),
                use_cache=False,
                tree_blocks=attention.lazy_blocks(runs, self.device, self.config),
                tree_store=partial(self._store_once, store) if store else None,
                tree_flex=flex.Flex.of(tree, runs, self.device) if is_fused else None,
            )
        hidden: Tensor = output.last_hidden_state.squeeze(0)
        return hidden

    def head(self, hidden: Tensor) -> Logits:
        """Return the logits of hidden states, with what the model does after its last layer."""
        head = self._stock.get_output_embeddings()
        config = self._stock.config  # of the wrappers, only Gemma 4 applies its text model's cap
        config = self.config if config.model_type == "gemma4" else config
        scale = getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
        cap = getattr(config, "final_logit_softcapping", None)

        def logits(slots: list[int], columns: list[int] | None) -> Tensor:
            with self._autocast():
                if columns is None:
                    scores: Tensor = head(select(hidden, slots))
                else:
                    scores = linear(select(hidden, slots), select(head.weight, columns))
            scores = scores if scale == 1 else scores * scale
            return scores if cap is None else cap * torch.tanh(scores / cap)

        return logits

    def flat(self, rows: Sequence[Sequence[int]], keep: Sequence[int], **kwargs: Any) -> Any:
        """Return the stock model's output on rows of one length, with logits at `keep` only."""
        index = torch.tensor(keep, device=self.device)
        with self._autocast():
            output = self._stock(**self._inputs(rows), logits_to_keep=index, **kwargs)
        if output.logits.shape[1] != len(keep):  # a model that ignores `logits_to_keep`
            output.logits = output.logits.index_select(1, index)
        return output

    @cached_property
    def _key_owners(self) -> dict[nn.Module, nn.Module]:
        if not (sources := attention.key_sources(self.config)):
            return {}
        layers = [layer.self_attn for layer in self._text_model.base_model.layers]
        return {layers[reader]: layers[source] for reader, source in sources.items()}

    def _store_once(
        self, store: attention.Store, layer: nn.Module, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Layers that share their keys and values keep one copy of them."""
        return store(self._key_owners.get(layer, layer), key, value)

    def _inputs(self, rows: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        if self.vision:
            return {"inputs_embeds": self.vision.embed(rows)}
        if min(map(min, rows)) < 0:
            raise InputError("these ids hold an image or a latent, which this model cannot read")
        return {"input_ids": torch.tensor(rows, device=self.device)}

    def _attend_by(self, name: str) -> None:
        """A vision tower keeps its own attention."""
        self._text_model.set_attn_implementation(name)

    @torch.no_grad()
    def _switch_to_tree(self) -> str | None:
        """Take up tree attention if a small tree agrees with the stock model; else say why not."""
        head = self._stock.get_output_embeddings()
        if not isinstance(head, nn.Linear) or head.bias is not None:
            return "its output layer is not a plain matrix"
        first, second = (3, 4, 5, 6), (3, 4, 7, 8)
        tree = Tree()
        slots = [*tree.insert(first), *tree.insert(second)]
        if getattr(self.config, "attn_logit_softcapping", None):
            self._attend_by("eager")  # the fused kernel drops the cap
        expected = self.flat([first, second], range(4), use_cache=False).logits.flatten(0, 1)
        stock_attention = self._text_model.config._attn_implementation
        self._attend_by(attention.NAME)
        got = self.head(self.hidden(tree, tree.take_runs()))(slots, None)
        tolerance = 1e-3 if self.dtype == torch.float32 else 0.1
        if (got - expected).float().norm() <= tolerance * expected.float().norm():
            return None
        self._attend_by(stock_attention)
        return "a trial on the tree disagreed with the stock model"


def lookup(table: Tensor, rows: dict[int, int] | None = None) -> Logits:
    """Return logits that are already made. `rows` maps slots to rows of the table."""

    def logits(slots: list[int], columns: list[int] | None) -> Tensor:
        scores = select(table, [rows[slot] for slot in slots] if rows else slots)
        return scores if columns is None else scores[:, columns]

    return logits
