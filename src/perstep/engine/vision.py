"""The eye of a vision-language model: an image's ids, and the embeddings that stand in for them.

The vision tower is frozen, so an image is encoded once, whichever versions of the weights read it.
"""

from collections import OrderedDict
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import AutoProcessor

from perstep.core import media
from perstep.core.errors import InputError
from perstep.core.media import Patch
from perstep.engine.tree import Ids

# In these, an image is a run of embeddings at plain positions, under causal attention.
ARCHITECTURES = frozenset({"idefics3", "smolvlm"})
KEPT_BYTES = 2**29


def sees(config: Any) -> bool:
    return config.model_type in ARCHITECTURES


def processor_of(model: Any) -> Any:
    return AutoProcessor.from_pretrained(model.config.name_or_path, trust_remote_code=False)


class Vision:
    """An image is scaled to so many `tiles` along its longer side.

    The processor's own default would blow any image up to 17 tiles.
    """

    def __init__(self, model: Any, processor: Any, tiles: int = 1) -> None:
        self.encoded = 0  # how many images have gone through the tower
        self.token: str = processor.image_token
        self._model, self._processor = model, processor
        size = {"longest_edge": tiles * model.config.vision_config.image_size}
        self._options = {"do_image_splitting": tiles > 1} | ({"size": size} if tiles > 1 else {})
        self._kept: OrderedDict[str, Tensor] = OrderedDict()
        self.patches = lru_cache(maxsize=1024)(self._patches)
        self._ids = lru_cache(maxsize=1024)(self._ids_of_shape)

    @property
    def most_tokens(self) -> int:
        """How many a square image takes."""
        return len(self._ids((64, 64)))

    def embed(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Return the input embeddings of rows of one length, which may hold patches."""
        ids = [[t.token if isinstance(t, Patch) else t for t in row] for row in rows]
        table = self._model.get_input_embeddings()
        plain: Tensor = table(torch.tensor(ids, device=table.weight.device))
        pixels, flat = self._model.config.image_token_id, enumerate(chain.from_iterable(rows))
        found = [(n, t) for n, t in flat if isinstance(t, Patch) and t.token == pixels]
        if not found:
            return plain
        features = {url: self._features(url) for url in dict.fromkeys(p.url for _, p in found)}
        if any(patch.offset >= len(features[patch.url]) for _, patch in found):
            raise InputError("these ids hold an image that was cut into other image_tiles")
        seen = torch.stack([features[patch.url][patch.offset] for _, patch in found])
        places = torch.tensor([place for place, _ in found], device=plain.device)
        return plain.flatten(0, 1).index_copy(0, places, seen.to(plain)).view_as(plain)

    def _patches(self, url: str) -> Ids:
        """Return all the ids that the processor writes for an image, each bound to that image."""
        ids = self._ids(media.opened(url).size)
        return tuple(Patch(url, offset, token) for offset, token in enumerate(ids))

    def _ids_of_shape(self, shape: tuple[int, int]) -> list[int]:
        from PIL import Image

        ids: list[int] = self._inputs(Image.new("RGB", shape))["input_ids"][0].tolist()
        return ids

    def _inputs(self, picture: Any) -> Any:
        return self._processor(
            text=self.token,
            images=[picture],
            add_special_tokens=False,
            return_tensors="pt",
            **self._options,
        )

    def _features(self, url: str) -> Tensor:
        """Return a row for each of an image's ids. Those between its tiles are left at 0."""
        if url not in self._kept:
            with torch.inference_mode(False), torch.no_grad():
                inputs = self._inputs(media.opened(url)).to(self._model.device)
                pixels = inputs["pixel_values"], inputs.get("pixel_attention_mask")
                [rows] = self._model.get_image_features(*pixels, return_dict=True).pooler_output
                is_pixels = inputs["input_ids"][0] == self._model.config.image_token_id
                self._kept[url] = rows.new_zeros(len(is_pixels), rows.shape[1])
                self._kept[url][is_pixels] = rows
            self.encoded += 1
            while sum(kept.nbytes + len(u) for u, kept in self._kept.items()) > KEPT_BYTES:
                self._kept.popitem(last=False)
        self._kept.move_to_end(url)
        return self._kept[url]
