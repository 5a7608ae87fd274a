"""Which key goes where. The providers' URLs are only looked at, and never called."""

from contextlib import suppress

import pytest

from perstep.core.protocols import ModelError
from perstep.models.server import address
from perstep.models.server.keys import key_for

from servers import FakeServer, Raw, act, quick

ASKED = [{"role": "user", "content": "Well?"}]
PROVIDERS = ["OPENAI", "AZURE_OPENAI", "ANTHROPIC", "GEMINI", "OPENROUTER", "GROQ"]

pytestmark = pytest.mark.usefixtures(quick.__name__)


@pytest.fixture(autouse=True)
def keys(quick, monkeypatch):
    for name in PROVIDERS:
        monkeypatch.setenv(f"{name}_API_KEY", f"key-of-{name}")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-mine")
    for name in ("OPENAI_BASE_URL", "AZURE_OPENAI_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)


def key_of(name):
    url, _, options = address.parse(name)
    return key_for(url, options).value.removeprefix("key-of-")


@pytest.mark.parametrize(
    ("name", "owner"),
    [
        ("https://api.openai.com/v1", "OPENAI"),
        ("https://mine.openai.azure.com/openai/v1", "AZURE_OPENAI"),
        ("https://api.anthropic.com/v1/", "ANTHROPIC"),
        ("https://generativelanguage.googleapis.com/v1beta/openai/", "GEMINI"),
        ("https://openrouter.ai/api/v1", "OPENROUTER"),
        ("https://api.groq.com/openai/v1", "GROQ"),
        ("http://api.openai.com/v1", ""),
        ("https://api.openai.com.example/v1", ""),
        ("https://notopenrouter.ai/api.openai.com/v1", ""),
        ("https://api.openai.com/v1#m,key_env=", ""),
        ("https://llm.example/v1#m,key_env=GROQ_API_KEY", "GROQ"),
    ],
)
def test_a_providers_variable_is_for_its_own_host(name, owner):
    assert key_of(name) == owner


def test_another_server_gets_nothing_of_the_account_unless_it_is_the_base_url(monkeypatch):
    with FakeServer() as server:
        act(server.url, ASKED)
        monkeypatch.setenv("OPENAI_BASE_URL", server.url[:-1])
        act(server.url, ASKED)
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/")
        act(server.url, ASKED)
    sent = [(h["authorization"], h["openai-organization"]) for h in server.headers]
    assert sent == [(None, None), (None, None), ("Bearer key-of-OPENAI", "org-mine")]


def test_azures_url_gives_the_version_the_model_and_the_header():
    url = "https://mine.openai.azure.com/openai/deployments/mini"
    assert address.parse(f"{url}/chat/completions?api-version=2024-10-21")[:2] == (url, "mini")
    with FakeServer() as server:
        act(f"{server.url}?api-version=2024-10-21#key_env=AZURE_OPENAI_API_KEY", ASKED)
    assert server.paths[-1].endswith("/chat/completions?api-version=2024-10-21")
    assert server.headers[0]["api-key"] == "key-of-AZURE_OPENAI"


@pytest.mark.parametrize("query", ["", "?api-version=1"])
def test_a_redirect_takes_no_key_to_another_server(query):
    with FakeServer() as other, FakeServer() as server:
        server.reply = [Raw(307, b"", {"Location": f"{other.url}/chat/completions"})]
        with suppress(ModelError):
            act(f"{server.url}{query}#key_env=GROQ_API_KEY", ASKED)
    assert "key-of" not in str([dict(headers) for headers in other.headers])
