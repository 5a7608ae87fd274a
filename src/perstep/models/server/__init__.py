"""Models behind an OpenAI-compatible URL, as policies and as helpers."""

import re

from perstep.core.errors import InputError


def is_server(model: str) -> bool:
    """Say whether a name is a URL, or is meant as one but lacks its scheme."""
    return "://" in model or bool(re.match(r"[\w.-]{2,}:\d+(/|#|$)", model))


def require_local(model: str, user: str) -> None:
    """Refuse a server where the weights themselves are needed."""
    if is_server(model):
        raise InputError(
            f"{user} needs the model's weights, which a server does not give: "
            "name a hub model or a folder as --model"
        )
