import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

import perstep
from perstep.envs.mcp_client import Server

from acting import Script, call, one, played, prepared, seen
from calling import gold

pytestmark = pytest.mark.slow

pytest.importorskip("mcp")

ROW = {"prompt": "Add 2.", "actions": [gold("add", n=2)]}


def alive(folder):
    def exists(pid):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
        return True

    return [path for path in folder.glob("*.pid") if exists(int(path.stem))]


@pytest.fixture
def command(tmp_path):
    yield [sys.executable, str(Path(__file__).with_name("mcp_server.py")), str(tmp_path)]
    assert list(tmp_path.glob("*.pid"))
    assert alive(tmp_path) == []


@pytest.fixture
def url(command):
    with subprocess.Popen([*command, "http"], stdout=subprocess.PIPE, text=True) as process:
        yield f"http://127.0.0.1:{process.stdout.readline().strip()}/mcp"
        process.kill()


def env(mcp, **settings):
    return {"name": "tools", "mcp": mcp} | settings


def test_each_episode_has_a_server_of_its_own(command):
    lines = call("add", n=-1), call("add", n="x"), call("add", n=2, times=1), call("look") * 2
    for episode in played(env(command), [ROW], Script(*lines, "Done."), samples=2):
        refused, invalid, *rest = seen(episode)
        assert refused.startswith("Error: ")
        assert "it only counts up" in refused
        assert "valid integer" in invalid
        assert rest == ["2", "2\n2", ""]
        assert ([s.reward for s in episode.steps], episode.outcome) == ([0, 0, 1, 0, 0], 1)
        assert episode.tools[0]["function"]["description"] == "Add to the total."


def test_a_check_can_ask_the_server_which_gets_only_the_named_variables(command, monkeypatch):
    async def check(tools):
        return (await tools.call_tool("look")).content[0].text == "3"

    monkeypatch.setenv("TRIAL_A", "1")
    monkeypatch.setenv("TRIAL_B", "1")
    lines = call("variables"), call("picture"), call("add", n=3), "Done."
    episode = one(env(" ".join(command), check=check, mcp_variables="TRIAL_A"), ROW, *lines)
    assert (seen(episode)[:2], episode.outcome) == (["TRIAL_A", "[image: not text]"], 1)


def test_a_server_that_dies_fails_the_episode(command):
    episode = one(env(command), ROW, call("die"), "Done.")
    assert (episode.status, episode.outcome) == ("failed", None)
    assert "out of luck" in episode.reason


def test_a_hung_server_is_ended_by_another_task_than_opened_it(command, tmp_path):
    async def main():
        await asyncio.create_task((server := Server(command)).open(None, 0, 0))
        asking = asyncio.create_task(server.run("hang", {}))
        while not (tmp_path / "hanging").exists():
            await asyncio.sleep(0.02)
        asking.cancel()
        await server.close()

    asyncio.run(main())


def test_a_program_that_ends_in_the_middle_of_a_call_leaves_no_server(command, tmp_path):
    program = f"""
import asyncio, os
from perstep.core import threads
from perstep.envs.mcp_client import Server

async def main():
    await server.open(None, 0, 0)
    server.asking = asyncio.create_task(server.run("hang", {{}}))
    while not os.path.exists({str(tmp_path / "hanging")!r}):
        await asyncio.sleep(0.02)

server = Server({command!r})
threads.run(main(), 60)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_a_url_gets_the_key_and_its_death_fails_the_episode(url, monkeypatch):
    monkeypatch.setenv("PERSTEP_MCP_TOKEN", "made-up")
    episode = one(env(url, read_only="header"), ROW, call("header"), call("add", n=2), "Done.")
    assert (seen(episode), episode.outcome) == (["Bearer made-up", "2", ""], 1)
    monkeypatch.setattr("perstep.envs.mcp_client.PING", 0.2)
    assert "the MCP server failed" in one(env(url), ROW, call("die"), "Done.").reason


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mcp": [sys.executable, "-c", "import absent_module"]}, "No module named"),
        ({"mcp": "./no-such-program"}, "No such file"),
        ({"mcp": "a", "mcp_variables": ["TRIAL_UNSET"]}, "TRIAL_UNSET, which is not set"),
        ({"mcp": "http://127.0.0.1:1", "mcp_variables": ["PATH"]}, "unless env.mcp is a command"),
        ({"mcp": ""}, "give a command or a URL"),
    ],
)
def test_a_server_that_cannot_start_is_named_before_any_episode(settings, cause):
    with pytest.raises(perstep.InputError, match=cause):
        prepared(env(**settings), [ROW], None)


def test_a_key_in_the_url_is_refused_and_not_repeated(url):
    with pytest.raises(perstep.InputError, match="PERSTEP_MCP_TOKEN") as refusal:
        prepared(env(url.replace("//", "//me:sesame@")), [ROW], None)
    assert "sesame" not in str(refusal.value)
    with pytest.raises(perstep.InputError, match="the MCP server failed"):
        prepared(env(f"{url}/elsewhere"), [ROW], None)
