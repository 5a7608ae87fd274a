"""Models behind an OpenAI-compatible URL, as policies and as helpers."""


def is_server(model: str) -> bool:
    return "://" in model
