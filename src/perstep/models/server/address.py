"""A server's name: `URL#model,option=value,...`. A key is never part of it."""

import json
import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, field_validator, model_validator

from perstep.core.errors import InputError
from perstep.core.settings import Settings
from perstep.models.usage import Prices

LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_OWN_FIELDS = {"model", "messages", "tools", "stream", *LIMIT_FIELDS}
_API_VERSION = re.compile(r"\?api-version=([\w.-]{1,32})$")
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
    api_version: str | None = None
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("key_env")
    @classmethod
    def _is_a_name(cls, value: str) -> str:
        if not re.fullmatch(r"([A-Z_][A-Z0-9_]*)?", value):  # it may be the key, so never quote it
            raise ValueError("give the upper-case name of an environment variable, not a key")
        return value

    @field_validator("extra_body")
    @classmethod
    def _are_extra(cls, fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if own := fields.keys() & _OWN_FIELDS:
            raise ValueError(f"{min(own)} is a field that perstep sets itself")
        return fields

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
    def query(self) -> dict[str, str]:
        return {"api-version": self.api_version} if self.api_version else {}


def parse(name: str) -> tuple[str, str | None, Options]:
    """Return the URL, the model if one is named, and the options. No error quotes a secret."""
    url, _, fragment = name.strip().partition("#")
    given: dict[str, Any] = {}
    if version := _API_VERSION.search(url):
        url, given["api_version"] = url[: version.start()], version[1]
    if "?" in url or "@" in url:
        raise InputError(
            "a server's URL is saved and shown, so it may hold no password, key or query: "
            "put the key in an environment variable, and name that as #model,key_env=NAME"
        )
    if not _is_http(url):
        raise InputError("a server's URL looks like http://host:port/v1, or https://host/v1#model")
    url, items = url.rstrip("/").removesuffix("/chat/completions"), _items(fragment)
    deployment = url.partition("/openai/deployments/")[2] or None
    model = items.pop(0) if items and "=" not in items[0] else deployment
    if any("=" not in item for item in items):
        raise InputError(f"{url}: write what follows as #model,option=value,option=value")
    for key, _, value in (item.partition("=") for item in items):
        given[key] = _json_or_text(value) if key.startswith("extra_body") else value
    try:
        options = Options.checked(given)
    except InputError as error:
        raise InputError(f"{url}: {error}") from None
    if dotted := [key for key in options.extra_body if "." in key]:
        raise InputError(f"{url}: give {dotted[0].partition('.')[0]} in extra_body as JSON")
    return url, model, options


def _items(fragment: str) -> list[str]:
    """Split at the commas that are not inside a JSON list or object."""
    items: list[str] = []
    for piece in fragment.split(","):
        if items and sum(map(items[-1].count, "[{")) > sum(map(items[-1].count, "]}")):
            items[-1] += f",{piece}"
        elif piece.strip():
            items.append(piece)
    return [item.strip() for item in items]


def _json_or_text(value: str) -> Any:
    try:
        return json.loads(value)
    except ValueError:
        return value


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_host and parts.scheme in ("http", "https") and url.isprintable()
