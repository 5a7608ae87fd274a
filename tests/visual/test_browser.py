"""Clicking, typing and looking closer, in a real Chromium."""

import json
import shutil
from functools import partial

import pytest
from PIL import Image

import perstep
from perstep.core import media
from perstep.core.settings import RunSettings
from perstep.envs.visual.browser import Browser
from perstep.envs.visual.look import Look
from perstep.rollout.branches import Branch
from perstep.rollout.groups import Rollouts
from perstep.rollout.tasks import Task

from acting import Script
from helpers import ROOT
from sandboxes import started
from servers import Listener

pytestmark = pytest.mark.slow

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")

KIOSK = ROOT / "examples/kiosk"
NOTE = json.loads((KIOSK / "tasks.jsonl").read_text().splitlines()[-1])
MAGENTA = (255, 0, 255)


@pytest.fixture
def opened():
    envs = []
    yield lambda site, task: envs.append(started(Browser(site), task)) or envs[-1]
    for env in envs:
        env.close()


@needs_chromium
def test_a_task_is_done_by_looking_typing_and_clicking(opened):
    env = opened(KIOSK, NOTE)
    [juice] = [x for x in (100, 256, 412) if env.picture.getpixel((x, 110)) == (255, 0, 0)]
    [screen], *_ = env.step("I will click(1, 1). No: click(x=300, y=270)")
    assert screen.getpixel((300, 270)) == MAGENTA
    _, _, ended, _, info = env.step('type("no ice")')
    assert (ended, info["outcome"]) == (False, 0.5)
    [screen], _, ended, _, info = env.step(f"click({juice}, 160)")
    assert (ended, info["outcome"]) == (True, 1)
    assert screen.getpixel((juice, 160)) == MAGENTA != screen.getpixel((300, 270))


@needs_chromium
def test_a_click_changes_the_state_though_the_screen_stays_and_a_refused_one_does_not(opened):
    env = opened(KIOSK, NOTE)
    first, second, refused = (env.step(f"click({x}, 5)")[4]["state"] for x in (5, 5, 9000))
    assert first != second == refused


@needs_chromium
def test_a_bad_command_is_told_and_play_goes_on(opened):
    env = opened(KIOSK, NOTE)
    for reply, cause in {
        "hello": "reply with one of",
        "click(9000, 1)": "off the screen",
        "click(1)": "argument y has no default",
        "click(1, 2, 3)": "use it as click(x, y)",
        "click(open('f'), 2)": "numbers or quoted text",
        'press("Nope")': "Unknown key",
        "zoom(9, 9, 1, 1)": "a box needs",
    }.items():
        (told, _), _, ended, _, info = env.step(reply)
        assert (cause in told, ended, info["valid"]) == (True, False, False), told
    assert env.step("done()")[2]


@needs_chromium
def test_links_and_scrolling_work_and_a_replay_sees_the_same(tmp_path):
    (tmp_path / "index.html").write_text('<a href="b é.html" style="font-size:99px">NEXT</a>')
    (tmp_path / "b é.html").write_text(
        '<body style="height:900px;background:linear-gradient(red,blue)">'
    )
    script, env = Script("click(50, 50)", "scroll(200)", "done()"), partial(Browser, tmp_path)
    rollouts = Rollouts(script, env, "test", RunSettings())
    task = Task("t", 0, {"prompt": "Go.", "check": "scrollY / 400"})
    [episode] = rollouts.collect([task], 1, "test")
    [branch] = rollouts.branch([Branch(episode, 2, steps=1)], "again")
    assert (episode.outcome, len({step.state for step in episode.steps})) == (0.5, 3)
    assert branch.steps[2].state == episode.steps[2].state


@needs_chromium
def test_a_page_reaches_nothing_outside_its_folder(opened, tmp_path):
    (site := tmp_path / "site").mkdir()
    (tmp_path / "secret.txt").write_text("secret")
    (site / "link.txt").symlink_to(tmp_path / "secret.txt")
    (site / "own.txt").write_text("own")
    with Listener() as outside:
        tried = ["own.txt", "link.txt", "..%2Fsecret.txt", f"file://{tmp_path}/secret.txt"]
        (site / "index.html").write_text(f"""<a href="{outside.url}" style="font-size:99px">OUT</a>
            <script>
            const read = (url) => fetch(url).then((r) => r.text(), () => "");
            window.found = Promise.all({json.dumps([*tried, outside.url])}.map(read));
            window.open("{outside.url}");
            navigator.sendBeacon("{outside.url}");
            const host = "{outside.url}".slice(7, -1);
            const rtc = new RTCPeerConnection({{iceServers: [
                {{urls: `turn:${{host}}?transport=tcp`, username: "a", credential: "b"}}]}});
            rtc.createDataChannel("");
            rtc.setLocalDescription();
            new WebSocket(`ws://${{host}}`);
            </script>""")
        check = "found.then((texts) => texts.join('') == 'own')"
        env = opened(site, {"prompt": "Go.", "check": check})
        assert env.step("click(50, 50)")[4]["outcome"] == 1
    assert not outside.visits


@needs_chromium
@pytest.mark.parametrize(
    ("task", "cause"),
    [({"page": "../gallery.py"}, "has no page"), ({"check": "nope.x"}, "nope is not defined")],
)
def test_a_bad_task_is_named_before_a_run(task, cause):
    with pytest.raises(perstep.InputError, match=cause):
        Browser(KIOSK).preflight([NOTE | task])


def test_zooming_and_annotating_and_then_answering():
    picture = Image.new("RGB", (200, 100), "white")
    picture.paste("blue", (150, 50, 170, 60))
    task = {"image": media.embedded(picture), "question": "Which colour?", "answer": "blue"}
    env = started(Look(), task)
    [close], *_ = env.step("zoom(150, 50, 170, 60)")
    assert (close.size, close.getcolors()) == ((512, 256), [(512 * 256, (0, 0, 255))])
    twin = env.fork()
    [framed], *_ = env.step('annotate(10, 10, 90, 90, "here")')
    assert (framed.getpixel((10, 80)), twin.picture.getpixel((10, 80))) == (MAGENTA, (255,) * 3)
    assert [e.step(said)[4]["outcome"] for e, said in ((env, " Blue."), (twin, "red"))] == [1, 0]
