"""Finding the code that the manual shows."""

import re

from helpers import ROOT


def shown(page, language, containing=""):
    """The one block of code in a guide that contains this text."""
    text = (ROOT / "docs" / f"{page}.md").read_text()
    [block] = [b for b in re.findall(rf"```{language}\n(.*?)```", text, re.S) if containing in b]
    return block
