"""Comparing pictures, and drawing on them. Nothing here changes the picture that it is given."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from perstep.core import media
from perstep.envs.commands import CommandError

INK = "magenta"


def named(source: str, folder: str | Path) -> Image.Image:
    """Return a task's picture, from a `data:` URL or from a file in `folder`."""
    return media.opened(source if source.startswith(("data:", "http")) else Path(folder, source))


def closeness(picture: Image.Image, target: Image.Image) -> float:
    """Return max(-1, 1 - |picture - target| / |white - target|): 0 for a blank, 1 for a copy."""
    wanted = np.asarray(target, np.float64)
    error, blank = (np.abs(x - wanted).mean() for x in (np.asarray(picture), 255))
    return float(max(-1, 1 - error / max(blank, 1e-3)))


def difference(picture: Image.Image, target: Image.Image) -> Image.Image:
    """Return a pale target, red where the picture lacks ink and blue where it has too much."""
    ours, wanted = (np.asarray(x, np.float64) / 255 for x in (picture, target))
    strength = np.abs(ours - wanted).max(2, keepdims=True)
    colour = np.where((ours - wanted).sum(2, keepdims=True) >= 0, [0.9, 0.1, 0.1], [0.1, 0.3, 0.9])
    pale = 0.85 + 0.15 * wanted.mean(2, keepdims=True)
    return Image.fromarray((255 * (pale + strength * (colour - pale))).round().astype(np.uint8))


def marked(picture: Image.Image, x: float, y: float) -> Image.Image:
    """Return the picture with a ring and a dot at a point."""
    pen = ImageDraw.Draw(picture := picture.copy())
    pen.circle((x, y), 9, outline=INK, width=3)
    pen.circle((x, y), 2, fill=INK)
    return picture


def zoomed(picture: Image.Image, box: tuple[int, int, int, int], size: int) -> Image.Image:
    """Return a part of the picture, `size` pixels on its longer side."""
    part = picture.crop(_inside(picture, box))
    width, height = (max(1, round(side * size / max(part.size))) for side in part.size)
    return part.resize((width, height), Image.Resampling.LANCZOS)


def annotated(picture: Image.Image, box: tuple[int, int, int, int], label: str) -> Image.Image:
    """Return the picture with a frame around a part, and a label in its corner."""
    pen, scale = ImageDraw.Draw(picture := picture.copy()), max(1, max(picture.size) // 256)
    pen.rectangle(_inside(picture, box), outline=INK, width=2 * scale)
    corner = box[0] + 4 * scale, box[1] + 2 * scale
    pen.text(corner, label, INK, font_size=12 * scale, stroke_width=1, stroke_fill="white")
    return picture


def _inside(picture: Image.Image, box: tuple[int, int, int, int]) -> tuple[int, int, int, int]:
    left, top, right, bottom = box
    if not (0 <= left < right <= picture.width and 0 <= top < bottom <= picture.height):
        raise CommandError(
            f"a box needs 0 <= left < right <= {picture.width} "
            f"and 0 <= top < bottom <= {picture.height}"
        )
    return box
