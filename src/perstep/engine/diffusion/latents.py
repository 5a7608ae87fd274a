"""A latent with all that a step from it needs, and that as a `data:` URL for the record."""

from typing import Annotated, NamedTuple, Self

from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, frombuffer, uint8

from perstep.core import media
from perstep.core.errors import InputError
from perstep.core.media import Patch
from perstep.core.settings import Denoising
from perstep.engine.tree import Ids

_KIND = "application/x-safetensors"


class Stage(Denoising):
    """How far a picture has got. `noise` is that of the step which led here."""

    prompt: str = ""
    level: Annotated[int, Field(ge=0)] = 0
    noise: float = 0.0


class Latent(NamedTuple):
    x: Tensor
    stage: Stage

    @classmethod
    def read(cls, url: str) -> Self:
        try:
            tensors = load(media.data_of(url))
            return cls(tensors["x"], Stage.model_validate_json(tensors["stage"].numpy().tobytes()))
        except (KeyError, ValueError, SafetensorError) as error:
            raise InputError("a step's latent is damaged, or is no latent") from error

    @classmethod
    def of(cls, ids: Ids) -> Self:
        if len(ids) != 1 or not isinstance(ids[0], Patch):
            raise InputError("a diffusion model learns only from steps that one has taken")
        return cls.read(ids[0].url)

    @property
    def url(self) -> str:
        stage = frombuffer(bytearray(self.stage.model_dump_json().encode()), dtype=uint8)
        return media.data_url(_KIND, save({"x": self.x.cpu().contiguous(), "stage": stage}))


def ids_of(url: str) -> Ids:
    """A latent is one token, as the context of a step or as its action."""
    return (Patch(url, 0, 0),)
