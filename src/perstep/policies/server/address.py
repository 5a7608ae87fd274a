"""A server's name: `URL#model,option=value,...`. A key is never part of it."""

import os
import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from perstep.errors import InputError
from perstep.policies.spending import Prices
from perstep.settings import Settings

DEFAULT_KEY_ENV = "OPENAI_API_KEY"

_Price = Annotated[float, Field(ge=0)]


class Options(Settings):
    """What may follow the model's name."""

    key_env: str | None = None
    input_price: _Price | None = None
    output_price: _Price | None = None
    concurrency: int = Field(64, ge=1, le=1000)
    calls_per_minute: Annotated[float, Field(gt=0)] | None = None
    timeout: float = Field(300.0, gt=0)
    retries: int = Field(6, ge=0)
    max_context: Annotated[int, Field(ge=1)] | None = None
    thinking_tokens: int = Field(0, ge=0)
    cache: bool = True

    @field_validator("key_env")
    @classmethod
    def _is_a_name(cls, value: str) -> str:
        if not re.fullmatch(r"([A-Z_][A-Z0-9_]*)?", value):  # it may be the key, so never quote it
            raise ValueError("give the upper-case name of an environment variable, not a key")
        return value

    @model_validator(mode="after")
    def _both_prices(self) -> Self:
        if (self.input_price is None) != (self.output_price is None):
            raise ValueError("input_price and output_price go together")
        return self

    @property
    def prices(self) -> Prices | None:
        if self.input_price is None or self.output_price is None:
            return None
        return Prices(self.input_price, self.output_price)

    @property
    def key_variable(self) -> str:
        return DEFAULT_KEY_ENV if self.key_env is None else self.key_env

    def key(self) -> str:
        """Return the key from the environment, or "" where none is asked for or set."""
        key = os.environ.get(self.key_variable, "").strip()
        if self.key_env and not key:
            raise InputError(f"the environment variable {self.key_env} holds no key")
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{self.key_variable} holds characters that no key has")
        return key


def parse(name: str) -> tuple[str, str | None, Options]:
    """Return the URL, the model if one is named, and the options. No error quotes a secret."""
    url, _, fragment = name.strip().partition("#")
    if "?" in url or "@" in url:
        raise InputError(
            "a server's URL is saved and shown, so it may hold no password, key or query: "
            f"put the key in {DEFAULT_KEY_ENV}, or name another variable with #model,key_env=NAME"
        )
    if not _is_http(url):
        raise InputError("a server's URL looks like http://host:port/v1, or https://host/v1#model")
    items = [item.strip() for item in fragment.split(",") if item.strip()]
    model = items.pop(0) if items and "=" not in items[0] else None
    if any("=" not in item for item in items):
        raise InputError(f"{url}: write what follows as #model,option=value,option=value")
    given: dict[str, Any] = dict(item.split("=", 1) for item in items)
    try:
        options = Options.checked(given)
    except InputError as error:
        raise InputError(f"{url}: {error}") from None
    return url.rstrip("/").removesuffix("/chat/completions"), model, options


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_host and parts.scheme in ("http", "https") and url.isprintable()
