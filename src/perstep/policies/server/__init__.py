"""Models behind an OpenAI-compatible URL, as policies and as helpers."""

from perstep.errors import InputError


def is_server(model: str) -> bool:
    return "://" in model


def require_local(model: str, user: str) -> None:
    """Refuse a server where the weights themselves are needed."""
    if is_server(model):
        raise InputError(
            f"{user} needs the model's weights, which a server does not give: "
            "name a hub model or a folder as --model"
        )
