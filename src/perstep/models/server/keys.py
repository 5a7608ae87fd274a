"""Which key a server is sent: only one that is meant for it."""

import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from perstep.core.errors import InputError
from perstep.models.server.address import Options

_OPENAI, _AZURE, _ANTHROPIC = "OPENAI_API_KEY", "AZURE_OPENAI_API_KEY", "ANTHROPIC_API_KEY"
_BY_DOMAIN = {
    "api.openai.com": (_OPENAI,),
    "openai.azure.com": (_AZURE,),
    "cognitiveservices.azure.com": (_AZURE,),
    "services.ai.azure.com": (_AZURE,),
    "api.anthropic.com": (_ANTHROPIC,),
    "generativelanguage.googleapis.com": ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    "openrouter.ai": ("OPENROUTER_API_KEY",),
    "api.groq.com": ("GROQ_API_KEY",),
    "ollama.com": ("OLLAMA_API_KEY",),
}
_BY_SETTING = {
    "OPENAI_BASE_URL": _OPENAI,
    "AZURE_OPENAI_ENDPOINT": _AZURE,
    "ANTHROPIC_BASE_URL": _ANTHROPIC,
}
_OPENAI_ACCOUNT = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}


@dataclass(frozen=True)
class Key:
    """`variable` is where the key is, or should be. Each field is empty if there is none."""

    variable: str = ""
    value: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    def complaint(self, url: str) -> str:
        """Explain a refusal without the server's own words, which may quote part of the key."""
        if self.value:
            return f"{url} refused the key in {self.variable}"
        if self.variable:
            return f"{url} wants a key: put it in {self.variable}"
        return f"{url} wants a key: name the variable that holds it, as #model,key_env=NAME"


def key_for(url: str, options: Options) -> Key:
    """Return the key that `key_env` names, or else that of the provider at this URL."""
    variables = _usual_variables(url) if options.key_env is None else [options.key_env]
    variable = next((name for name in variables if _read(name)), next(iter(variables), ""))
    if not (value := _read(variable)):
        if options.key_env:
            raise InputError(f"the environment variable {variable} holds no key")
        return Key(variable)
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"{variable} holds characters that no key has")
    if options.api_version and not value.startswith("eyJ"):  # an Entra token is a bearer's
        return Key(variable, value, {"api-key": value})
    headers = {"authorization": f"Bearer {value}"}
    if _OPENAI in _usual_variables(url):
        headers |= {header: _read(name) for header, name in _OPENAI_ACCOUNT.items() if _read(name)}
    return Key(variable, value, headers)


def _usual_variables(url: str) -> list[str]:
    parts, variables = urlsplit(url), list[str]()
    for domain, names in _BY_DOMAIN.items():
        if parts.scheme == "https" and f".{parts.hostname}".endswith(f".{domain}"):
            variables.extend(names)
    for setting, name in _BY_SETTING.items():
        if (base := _read(setting).rstrip("/")) and f"{url}/".startswith(f"{base}/"):
            variables.append(name)
    return variables


def _read(variable: str) -> str:
    return os.environ.get(variable, "").strip()
