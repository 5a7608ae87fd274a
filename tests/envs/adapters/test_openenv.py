import json
import random
import socket
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Literal

import pytest
import uvicorn
from fastmcp import FastMCP
from openenv.core import GenericEnvClient
from openenv.core import env_server as package

from perstep import InputError
from perstep.core.episode import text_of
from perstep.envs.adapters.openenv import OpenEnv
from perstep.rollout.statistics import require_some
from perstep.rollout.tasks import Task

from helpers import Repeater, play
from players import rollouts_in, roots

pytestmark = pytest.mark.slow


class Step(package.Action):
    way: Literal["left", "right"]


class Purchase(package.Action):
    """Buy some of an item."""

    item: str
    count: int = 1


class Seen(package.Observation):
    text: str


class Walk(package.Environment):
    """Three steps, paid only at the end."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = package.State()

    def reset(self, seed=None, start=0):
        self.rng, self.place, self.left = random.Random(seed), start, 3
        return Seen(text=f"At {start}.", metadata={"secret": 1})

    def step(self, action: Step):
        self.place += self.rng.randint(1, 9) * (1 if action.way == "right" else -1)
        self.left -= 1
        reward = None if self.left else self.place
        return Seen(text=f"At {self.place}.", done=not self.left, reward=reward)


class Shop(package.Environment[Purchase, Seen, package.State]):
    state = package.State()

    def reset(self, **_):
        return Seen(text="Shop.")

    def step(self, action):
        raise NotImplementedError

    async def step_async(self, action):
        if action.item == "bug":
            raise KeyError("out of order")
        reward = None if action.item == "air" else action.count
        return Seen(text=action.item, reward=reward, done=action.item == "bag")


class Adder(package.MCPEnvironment):
    state = package.State()

    def __init__(self):
        tools = FastMCP("adder")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Add two numbers."""
            return a + b

        super().__init__(tools)

    def reset(self, **_):
        return package.Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError


@contextmanager
def serving(kind, action, sessions):
    """OpenEnv's own server, without its web page, on loopback."""
    app = package.create_fastapi_app(kind, action, Seen, max_concurrent_envs=sessions)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def urls():
    kinds = {Walk: (Step, 2), Shop: (Purchase, 1), Adder: (package.CallToolAction, 1)}
    with ExitStack() as stack:
        yield {kind: stack.enter_context(serving(kind, *rest)) for kind, rest in kinds.items()}


@pytest.fixture(params=["server", "class"])
def adapter(request, urls):
    def of(kind):
        given = {"url": urls[kind]} if request.param == "server" else {"environment": kind}
        return partial(OpenEnv, **given)

    return of


def calling(*arguments, name="act"):
    calls = [
        {"id": f"c{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(a)}}
        for n, a in enumerate(arguments)
    ]
    return Repeater({"role": "assistant", "content": "", "tool_calls": calls})


def test_more_episodes_than_sessions_equal_those_played_directly(adapter):
    episodes = roots(rollouts_in(adapter(Walk)), tasks=6)
    with serving(Walk, Step, 1) as url, GenericEnvClient(url).sync() as client:
        for episode in episodes:
            assert text_of(episode.messages) == client.reset(seed=episode.seed).observation["text"]
            results = [client.step({"way": step.text}) for step in episode.steps]
            shown = [text_of(step.observation) for step in episode.steps]
            assert shown == [result.observation["text"] for result in results]
            assert (len(shown), episode.score) == (3, results[-1].reward)


def test_a_task_gives_the_arguments_of_reset_and_metadata_stays_hidden(adapter):
    [episode] = rollouts_in(adapter(Walk)).collect([Task("t", 0, {"start": 7, "id": 1})], 1, "u")
    assert (text_of(episode.messages), episode.meta["metadata"]) == ("At 7.", {"secret": 1})


def test_typed_actions_are_tool_calls_and_a_bad_one_is_answered(adapter):
    calls = {"item": "egg", "count": 2}, {"item": "egg", "count": "x"}, {"item": "bag"}, {}
    [episode] = play(adapter(Shop), calling(*calls))
    [step], [tool] = episode.steps, episode.tools
    egg, error, bag, late = (message["content"] for message in step.observation)
    assert list(tool["function"]["parameters"]["properties"]) == ["item", "count"]
    assert (egg, error[:13], bag, late[:8]) == ("egg", "Error: count:", "bag", "Not done")
    assert (episode.outcome, step.meta["valid"]) == (3, False)


@pytest.mark.parametrize(
    ("reply", "score"), [('{"item": "egg"}', 1), ('{"item": "air"}', -1), ("Hm.", -3)]
)
def test_an_episode_that_a_limit_ends_is_forfeited(adapter, reply, score):
    [episode] = play(adapter(Shop), Repeater(reply), max_steps=2)
    assert (episode.status, episode.score, episode.success) == ("truncated", score, False)


def test_a_fault_of_the_environment_is_not_scored(adapter):
    with pytest.raises(InputError, match="out of order"):
        require_some(play(adapter(Shop), calling({"item": "bug"})))


def test_an_mcp_environment_offers_its_own_tools(adapter):
    [episode] = play(adapter(Adder), calling({"a": 2, "b": 3}, {"a": 2}, name="add"), max_steps=1)
    total, error = (message["content"] for message in episode.steps[0].observation)
    assert [tool["function"]["name"] for tool in episode.tools] == ["add"]
    assert (total, error[:6]) == ("5", "Error:")
    assert play(adapter(Adder), Repeater("It is 5."))[0].status == "done"


def test_bad_settings_are_refused_before_a_run(urls):
    with pytest.raises(InputError, match=r"no OpenEnv server answers.*404"):
        OpenEnv(f"{urls[Walk]}/web").preflight([])
    with pytest.raises(InputError, match="must make an OpenEnv Environment"):
        OpenEnv(environment=dict).preflight([])
    with pytest.raises(InputError, match="give one of"):
        OpenEnv()
