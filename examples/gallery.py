"""Play fixed replies in each environment that is seen, and draw what a policy would be shown.

    python examples/gallery.py docs/seeing.png

No model is needed. The replies show each environment's form of an action.
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure
from PIL.Image import Image

from perstep.envs.control.env import Control
from perstep.envs.visual.browser import Browser
from perstep.envs.visual.drawing import Svg, WebPage

HOUSE = """<rect x="28" y="60" width="72" height="56" fill="orange"/>
<polygon points="16,60 64,16 112,60" fill="brown"/><rect x="54" y="84" width="20" height="32"/>"""
TRY = """<rect x="28" y="60" width="72" height="56" fill="orange"/>
<circle cx="108" cy="20" r="14" fill="gold"/><polygon points="28,60 64,24 100,60" fill="brown"/>"""
CARD = '<h2 style="background:navy;color:white">Hello</h2><p>A short page.</p><button>Go</button>'
PLAYS = {
    "svg": (Svg(), {"code": HOUSE}, [TRY]),
    "web-page": (WebPage(), {"code": CARD}, ['<h2 style="background:navy">Hello</h2><hr>']),
    "browser": (
        Browser(Path(__file__).with_name("kiosk")),
        {"prompt": "Order tea.", "check": "ordered.includes('Tea')"},
        ["click(256, 160)", "zoom(20, 230, 280, 370)"],
    ),
    "control": (
        Control("MiniGrid-DoorKey-6x6-v0", sees="both"),
        None,
        ['pick_up("key")', "open_door()"],
    ),
}


def pictures(env, task, replies):
    seen, _ = env.reset(seed=1, options={"task": task})
    yield from (("the start", item) for item in seen if isinstance(item, Image))
    for reply in replies:
        seen, _, _, _, info = env.step(reply)
        gains = [f"{entry['score']:+.2f}" for entry in info.get("feedback", ()) if "span" in entry]
        titles = [f"gains {' '.join(gains)}", "the difference"] if gains else [reply]
        yield from zip(titles, (item for item in seen if isinstance(item, Image)), strict=True)
    getattr(env, "close", list)()


if __name__ == "__main__":
    figure = Figure(figsize=(7, 8), dpi=100, layout="constrained")
    for row, (name, play) in zip(figure.subplots(len(PLAYS), 3), PLAYS.items(), strict=True):
        row[0].set_ylabel(name, family="monospace")
        for axes, (title, picture) in zip(row, list(pictures(*play)), strict=True):
            axes.imshow(picture)
            axes.set(xticks=[], yticks=[])
            axes.set_title(title, size=10)
    figure.savefig(sys.argv[1] if sys.argv[1:] else "gallery.png")
