"""The environment variables that lead an unedited agent to the policy."""

import os

_NO_KEY = "unused"


def pointing_at(base_url: str) -> dict[str, str]:
    """Return this process's variables, with OpenAI's and Anthropic's clients led to a base URL.

    The real keys are withheld, so that a client which ignores the URL cannot be billed. The Agents
    SDK would upload every episode as a trace.
    """
    root = base_url.removesuffix("/v1")  # Anthropic's clients add that
    unproxied = os.environ.get("no_proxy", os.environ.get("NO_PROXY"))
    kept = {name: value for name, value in os.environ.items() if name != "ANTHROPIC_AUTH_TOKEN"}
    return {
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        **kept,
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), base_url),
        **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"), root),
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), _NO_KEY),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join(filter(None, [unproxied, "127.0.0.1"]))),
    }
