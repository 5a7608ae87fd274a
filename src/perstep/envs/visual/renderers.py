"""Code to pixels. Each renderer gives a picture for each document, or None where it has none."""

import re
from collections.abc import Sequence
from functools import cache
from threading import Lock
from typing import Any
from xml.etree import ElementTree

from PIL.Image import Image

from perstep.core import media
from perstep.core.errors import needs_extras
from perstep.envs.visual import chromium
from perstep.envs.workers import CheckerError, Workers

SECONDS = 10.0  # of CPU time for one SVG

_SVG = "http://www.w3.org/2000/svg"
_starting = Lock()


def svg(documents: Sequence[str], size: int) -> list[Image | None]:
    """Render in another process, since a few filters can take hours. One such ends the work."""
    with needs_extras(), _starting:
        import resvg_py  # noqa: F401

        workers = _workers()
    drawn: list[Image | None] = [None] * len(documents)
    for place, document in enumerate(documents):
        try:
            drawn[place] = media.opened(url) if (url := workers(document, size)) else None
        except CheckerError:
            break
    return drawn


def html(documents: Sequence[str], size: int) -> list[Image | None]:
    """Render with scripts off. A page that never loads ends the work."""
    pages = {str(place): document for place, document in enumerate(documents)}
    page = chromium.open_page(pages.get, (size, size), scripts=False)
    from playwright.async_api import TimeoutError

    drawn: list[Image | None] = [None] * len(documents)
    try:
        for place in range(len(documents)):
            chromium.call(page.goto(f"{chromium.HOME}{place}"))
            drawn[place] = media.opened(chromium.call(chromium.screenshot(page)))
    except TimeoutError:
        pass
    finally:
        chromium.call(page.context.close())
    return drawn


@cache
def _workers() -> Workers:
    return Workers(f"{__name__}:_drawn", SECONDS)


def _drawn(code: str, size: int) -> str | None:
    import resvg_py

    try:
        root = _sealed(code, size)
        has_text = root.find(f".//{{{_SVG}}}text") is not None  # only then are fonts worth loading
        text = ElementTree.tostring(root, "unicode")
        png = resvg_py.svg_to_bytes(text, background="white", skip_system_fonts=not has_text)
    except (ElementTree.ParseError, ValueError):
        return None
    return media.data_url("image/png", bytes(png))


def _sealed(code: str, size: int) -> Any:
    """Put the code in a canvas of our own, less every link that leads out of it.

    Inside an element no entity can be declared. A whole `svg` is scaled to fit.
    """
    spaces = f'xmlns="{_SVG}" xmlns:xlink="http://www.w3.org/1999/xlink"'
    root = ElementTree.fromstring(f'<svg {spaces} width="{size}" height="{size}">{code}</svg>')
    for element in root.iter():
        for key, value in element.items():
            if key.endswith("href") and not value.startswith("#"):
                del element.attrib[key]
    for whole in root.findall(f"{{{_SVG}}}svg"):
        sides = [re.fullmatch(r"([\d.]+)(px)?", whole.get(s, "")) for s in ("width", "height")]
        box = " ".join(side[1] if side else str(size) for side in sides)
        whole.attrib |= {"viewBox": whole.get("viewBox", f"0 0 {box}")}
        whole.attrib |= {"width": str(size), "height": str(size)}
    return root
