"""A text far past the context is never tokenised whole, wherever it comes from."""

import subprocess
import sys

import pytest

from perstep.core.episode import Episode
from perstep.engine.shortening import shortened
from perstep.models.encoding import Encoder
from perstep.models.rendering.renderer import renderer_of

import helpers
import tiny

UNDER_A_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
import threading, httpx, helpers, tiny
from perstep import Episode
from perstep.api import serving
from perstep.core.settings import PolicySettings
from perstep.judges.measured.reader import Reader
from perstep.models.encoding import Encoder
from perstep.models.local import LocalModel

huge, engine = "ab cd " * 4_000_000, tiny.engine()
said = [{"role": "user", "content": huge}]

class Flood:
    def reset(self, *, seed, options):
        self.floods = options["sample"] == 0
        return "Go.", {}
    def step(self, action):
        return huge, 1.0, not self.floods, False, {}

played = helpers.play(Flood, LocalModel(engine, PolicySettings(max_tokens=1)), samples=2)
assert ["context overflow" in (e.reason or "") for e in played] == [True, False]

logged = Episode(messages=said, steps=[{"action": "ok"}, {"action": huge}])
encoder, reader = Encoder(engine, closed=True), Reader(engine)
assert [tokens is None for tokens in encoder.steps(logged)] == [False, True]
assert (encoder.counts["windowed"], encoder.counts["too_long"]) == (1, 1)
assert reader.scores(reader.actions(logged), "") == [None, None]
count = LocalModel(engine).count
assert 0.99 < count(huge) / count(huge[:2400]) / 10_000 < 1.01

def ask(server):
    def post():
        url = f"{server.url}v1/chat/completions"
        try:
            for messages in (said, [{"role": "user", "content": "hi"}]):
                body = {"messages": messages, "max_tokens": 1}
                print(httpx.post(url, json=body, trust_env=False, timeout=None).status_code)
        finally:
            server.should_exit = True
    threading.Thread(target=post).start()

serving.serve({"model": sys.argv[1]}, None, "127.0.0.1", 0, ask)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_24_megabytes_in_play_training_judging_and_serving_fit_under_a_cap(model_folder):
    command = [sys.executable, "-c", UNDER_A_CAP, model_folder]
    done = subprocess.run(
        command, cwd=helpers.ROOT / "tests", capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout.split()) == (0, ["400", "200"]), done.stderr[-2000:]


@pytest.mark.parametrize("text", ["", "a " * 40, "a" + " " * 9000 + "b", "a " * 99 + " " * 9000])
def test_a_text_stays_whole_unless_both_of_its_ends_overflow(text):
    assert shortened(text, str.split, 10) == text


def test_a_window_on_a_huge_message_has_the_true_start_and_end():
    engine, text = tiny.engine(), " ".join(map(str, range(30_000)))
    messages, renderer = [{"role": "user", "content": text}], renderer_of(engine)
    prompt = renderer.render(messages)
    whole = tiny.tokenizer().encode(prompt)
    assert len(renderer.encode(prompt, start=True)) < len(whole) / 2
    episode = Episode(messages=messages, steps=[{"action": "ok"}])
    [tokens] = Encoder(engine, 128, closed=True).steps(episode)
    assert tokens.context == whole[:16] + whole[16 - len(tokens.context) :]
