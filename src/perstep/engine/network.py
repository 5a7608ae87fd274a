"""Forward passes through a stock `transformers` model: over a tree, or over plain rows."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from perstep.core.errors import InputError, log
from perstep.engine import attention, flex, layers, recurrent, support, vision, wrappers
from perstep.engine.head import ValueHead
from perstep.engine.layout import Layout
from perstep.engine.logits import Logits, select
from perstep.engine.memory import Sizes
from perstep.engine.paged_layout import PagedLayout
from perstep.engine.tree import Tree
from perstep.engine.tree_layout import TreeLayout


class Network:
    """A causal language model, perhaps under PEFT, and the path that is exact for it."""

    def __init__(self, model: Any, dtype: torch.dtype | None = None, image_tiles: int = 1) -> None:
        """`dtype` is what it computes in, where that is not what its weights are kept in."""
        self.model = model.eval()  # for good: dropout would make log-probs random
        self._stock = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.config = self._stock.config.get_text_config()
        self.device: torch.device = self._stock.device
        self.dtype: torch.dtype = dtype or self._stock.dtype
        self._autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
        if self.dtype != self._stock.dtype:
            self._autocast = partial(torch.autocast, self.device.type, torch.bfloat16)
        self.vision, self._decoder = None, self._stock.base_model
        if vision.sees(self._stock.config):
            self.vision = vision.Vision(self._stock, vision.processor_of(self._stock), image_tiles)
            self._decoder = self._decoder.text_model
        self._text_model = wrappers.text_model(self._stock)
        width = self._stock.get_output_embeddings().weight.shape[1]
        self.value_head = ValueHead(width).to(self.device)
        self.stable_length = support.stable_length(self.config)
        self.checkpoints = False
        self._heads: list[tuple[nn.Module, flex.Heads]] = []  # of each layer, as a trial saw them
        self._state_bytes = 0
        self.obstacle = support.obstacle(self._stock.config) or self._switch_to_tree()
        if self.obstacle:
            log.warning(f"This model takes the slower flat path, because {self.obstacle}.")

    @cached_property
    def sizes(self) -> Sizes:
        keys = sum(h.keys * (h.key_width + h.value_width) for h in dict(self._heads).values())
        keys = support.key_count(self.config) if self.obstacle else keys
        return Sizes.of(self._text_model.base_model, self.dtype, keys, self._state_bytes)

    @cached_property
    def fuses_sampling(self) -> bool:
        """Found out when first needed, since the trial compiles kernels."""
        with torch.inference_mode():
            return self._is_cuda and self._flex_agrees(PagedLayout.for_trial(self.device))

    @cached_property
    def fuses_scoring(self) -> bool:
        with torch.inference_mode(False), torch.enable_grad():
            return self._is_cuda and self._flex_agrees([TreeLayout.for_trial(self.device)])

    def checkpoint_layers(self) -> None:
        """From now on, compute each layer again in the backward pass."""
        if not self.checkpoints:
            layers.checkpoint_layers(self.model)
        self.checkpoints = True

    def hidden(self, layout: Layout, **kwargs: Any) -> Tensor:
        """Return the last hidden state of each token of a pass."""
        with self._autocast():
            output = self._decoder(
                **self._inputs([layout.tokens]),
                position_ids=layout.positions[None],
                use_cache=False,
                layout=layout,
                key_owners=self._key_owners,
                **kwargs,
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
        """Return the stock model's output, with logits at `keep` only. Short rows are padded."""
        index, width = torch.tensor(keep, device=self.device), max(map(len, rows))
        if any(len(row) < width for row in rows):
            lengths = torch.tensor([[len(row)] for row in rows], device=self.device)
            kwargs["attention_mask"] = (torch.arange(width, device=self.device) < lengths).long()
            rows = [[*row, *[0] * (width - len(row))] for row in rows]
        for rotary in self._dynamic_ropes:  # each keeps its longest row until it sees a short one
            rotary(index.float(), 0 * index[None])
        with self._autocast():
            output = self._stock(**self._inputs(rows), logits_to_keep=index, **kwargs)
        if output.logits.shape[1] != len(keep):  # a model that ignores `logits_to_keep`
            output.logits = output.logits.index_select(1, index)
        return output

    def agree(self, got: Tensor, expected: Tensor) -> bool:
        """Say whether two results differ only by this network's rounding."""
        tolerance = 1e-3 if self.dtype == torch.float32 else 0.1
        return bool((got - expected).float().norm() <= tolerance * expected.float().norm())

    @property
    def _is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def _flex_agrees(self, layouts: Sequence[Layout]) -> bool:
        return flex.agrees(layouts, dict.fromkeys(heads for _, heads in self._heads), self.dtype)

    @cached_property
    def _dynamic_ropes(self) -> list[nn.Module]:
        return [m for m in self._text_model.modules() if getattr(m, "rope_type", "") == "dynamic"]

    @cached_property
    def _key_owners(self) -> dict[nn.Module, nn.Module]:
        if not (sources := attention.key_sources(self.config)):
            return {}
        modules = [layer.self_attn for layer in self._text_model.base_model.layers]
        return {modules[reader]: modules[source] for reader, source in sources.items()}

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
        rows, tree = [(3, 4, 5, 6, 7), (3, 4, 5, 8, 9), (3, 4, 7, 8, 9)], Tree()
        slots = [slot for row in rows for slot in tree.insert(row)]
        if getattr(self.config, "attn_logit_softcapping", None):
            self._attend_by("eager")  # the fused kernel drops the cap
        expected = self.flat(rows, range(5), use_cache=False).logits.flatten(0, 1)
        stock_attention = self._text_model.config._attn_implementation
        self._attend_by(attention.NAME)
        recurrent.follow_layouts(self._text_model)
        start = TreeLayout(tree, self.device, stop=2)
        hidden = [self.hidden(start, watch=self._heads)]
        saved = start.saved()
        hidden.append(self.hidden(TreeLayout(tree, self.device, 2, earlier=[saved])))
        if self.agree(self.head(torch.cat(hidden))(slots, None), expected):
            self._state_bytes = sum(
                x.nbytes for name, x in saved.items() if name[-1] in recurrent.PARTS
            )
            return None
        self._attend_by(stock_attention)
        return "a trial on the tree disagreed with the stock model"


def lookup(table: Tensor, rows: dict[int, int] | None = None) -> Logits:
    """Return logits that are already made. `rows` maps slots to rows of the table."""

    def logits(slots: list[int], columns: list[int] | None) -> Tensor:
        scores = select(table, [rows[slot] for slot in slots] if rows else slots)
        return scores if columns is None else scores[:, columns]

    return logits
