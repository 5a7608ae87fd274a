import os
import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from unittest.mock import AsyncMock

import httpx
import openai
import pytest

import perstep
from perstep.api import serving
from perstep.serve import hosts

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "true"  # or the Agents SDK uploads what it does


@pytest.fixture(autouse=True)
def no_secrets(monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", hosts.TOKEN):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def says(monkeypatch):
    """Make the tiny model write these replies in turn, as text or ids, whatever their format."""
    from perstep.engine import sampling
    from perstep.models.token_model import TokenModel

    import tiny

    def script(*replies):
        encode = tiny.tokenizer().encode
        spelled = (encode(reply) if isinstance(reply, str) else reply for reply in replies)
        left = [token for ids in spelled for token in [*ids, tiny.END]]
        monkeypatch.setattr(sampling, "_draw_free", lambda *_: [left.pop(0)])
        monkeypatch.setattr(TokenModel, "_matcher", AsyncMock(return_value=None))

    return script


class Served:
    """`perstep serve` on a thread, with clients for it."""

    def __init__(self, settings, out):
        self.out, started = out, queue.Queue()
        pool = ThreadPoolExecutor(1)
        self._running = pool.submit(serving.serve, settings, out, "127.0.0.1", 0, started.put)
        self._running.add_done_callback(lambda _: started.put(None))
        pool.shutdown(wait=False)
        self._server = started.get() or self._running.result()
        self.url = self._server.url
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)

    def client(self, path="v1", key="sk-private"):
        return openai.OpenAI(base_url=self.url + path, api_key=key, max_retries=0)

    def chat(self, *texts, path="v1", **options):
        """Send a conversation in which the user and the assistant take turns."""
        roles = ["user", "assistant"] * len(texts)
        messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
        return self.client(path).chat.completions.create(model="m", messages=messages, **options)

    def note(self, path="v1", **body):
        return self.http.post(f"{path}/feedback", json=body)

    def stop(self):
        """Stop, and return what was recorded."""
        self._server.should_exit = True
        self.http.close()
        return perstep.read(self.out) if self._running.result() else []


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as stack:
        numbers = count()

        def start(model, **settings):
            served = Served({"model": model} | settings, tmp_path / f"{next(numbers)}.jsonl")
            stack.callback(served.stop)
            return served

        yield start
