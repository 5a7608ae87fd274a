"""What a renderer of one's own is made from. This needs `transformers`."""

from perstep.models.rendering.parsing import Parsed
from perstep.models.rendering.renderer import Renderer

__all__ = ["Parsed", "Renderer"]
