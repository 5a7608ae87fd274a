"""Drawings and pages: each element's gain, and that a renderer loads nothing from outside."""

import shutil

import numpy as np
import pytest
from PIL import Image

import perstep
from perstep.envs.visual import markup, pictures, renderers
from perstep.envs.visual.drawing import Svg, WebPage
from perstep.trainer.run_folder import RunFolder

from helpers import advantages, near
from sandboxes import played, started
from servers import Listener

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")

TARGET = {"code": '<rect width="64" height="128"/>'}
HALF, OTHER_HALF = '<rect width="64" height="64"/>', '<rect y="64" width="64" height="64"/>'
STRAY = '<rect x="64" width="32" height="64"/>'


def gains(reply, info):
    marked = (entry for entry in info["feedback"] if "span" in entry)
    return [(reply[slice(*entry["span"])].strip(), entry["score"]) for entry in marked]


def is_blank(picture):
    return picture.getextrema() == ((255, 255),) * 3


@pytest.mark.parametrize(
    ("code", "ends"),
    [
        ("<g><a/><b x='>'/></g>", ["<g><a/></g>", "<g><a/><b x='>'/></g>"]),
        ("<!-- <a/> --><p>hi<br>you</p>", ["<p>hi<br></p>", "<p>hi<br>you</p>"]),
        ("<g><a/><b x=", ["<g><a/></g>"]),
        ("<g>" * 65 + "<a/>", []),
    ],
)
def test_every_prefix_is_closed(code, ends):
    found = markup.prefixes(code, markup.VOID)
    assert [prefix.code.removeprefix("<!-- <a/> -->") for prefix in found] == ends


def test_each_element_gets_the_change_that_it_made():
    reply = f"<think><rect/></think>Hére:\n```svg\n{HALF}\n{STRAY}\n{OTHER_HALF}\n```"
    seen, _, ended, _, info = started(Svg(), TARGET).step(reply)
    assert gains(reply, info) == [(HALF, 0.5), (STRAY, -0.25), (OTHER_HALF, 0.5)]
    assert (info["outcome"], ended) == (0.75, False)
    extra, right = (seen[3].getpixel(point) for point in ((70, 9), (9, 9)))
    assert extra[2] > 200 > 50 > extra[0]
    assert len(set(right)) == 1


@pytest.mark.parametrize(("each_turn", "outcome"), [("add", 1.0), ("replace", 0.5)])
def test_a_second_turn_adds_or_replaces(each_turn, outcome):
    env = started(Svg(each_turn=each_turn), TARGET)
    env.step(HALF)
    _, _, ended, _, info = env.fork().step(OTHER_HALF)
    assert (gains(OTHER_HALF, info), info["outcome"], ended) == ([(OTHER_HALF, 0.5)], outcome, True)


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ('<?xml version="1.0"?><svg width="8" height="8"><rect width="4" height="8"/></svg>', 1),
        ('<svg viewBox="0 0 2 2" xmlns="http://www.w3.org/2000/svg"><path d="M0 0H1V2H0"/>', 1),
        (f'<svg><g>{HALF}<rect y="64" wid', 0.5),
        (f"{HALF}<rect width=64/>", 0.5),
        ('<rect width="1" height="128"/>'.join(["<g/>"] * 100), 1 / 64),
        ("I cannot draw.", 0),
    ],
)
def test_whatever_renders_counts(reply, outcome):
    info = started(Svg(), TARGET).step(reply)[4]
    assert info["outcome"] == pytest.approx(outcome)
    assert sum(score for _, score in gains(reply, info)) == pytest.approx(outcome)
    assert len(gains(reply, info)) <= 64


def test_ir4rl_tells_good_elements_from_bad_in_one_reply():
    log = played(lambda: Svg(turns=1), TARGET, f"{HALF}{STRAY}", samples=2)
    size = np.sqrt((0.5**2 + 0.25**2) / 2)
    assert advantages(log, "ir4rl") == near([[0.5 / size, -0.25 / size]] * 2)


def test_ir4rl_trains_on_the_tokens_of_each_element(tmp_path):
    from seeing import save_vlm

    class Chosen(Svg):
        def reset(self, **given):
            seen, info = super().reset(seed=0, options={"task": TARGET})
            return seen, info | {
                "choices": [f"{a}\n{b}" for a in (HALF, STRAY) for b in (HALF, STRAY)]
            }

    given = {"model": save_vlm(tmp_path / "vlm"), "updates": 1, "tasks": 1, "eval_episodes": 1}
    perstep.train(env=Chosen, out=tmp_path / "run", samples=6, **given)
    run = RunFolder(tmp_path / "run")
    steps = [step for episode in perstep.read(run.episodes(1)) for step in episode.steps]
    assert {step.text.strip() for step in steps} == {HALF, STRAY}
    assert sum(step.continues for step in steps) == len(steps) / 2
    assert run.rows()[0]["logprob_gap"] < 1e-3 < run.rows()[0]["grad_norm"]


def test_an_svg_loads_no_file_and_no_url(tmp_path):
    import resvg_py

    Image.new("RGB", (8, 8), "red").save(file := tmp_path / "secret.png")
    plain = f'<svg xmlns="http://www.w3.org/2000/svg"><image href="{file}"/></svg>'
    assert not is_blank(perstep.core.media.opened(bytes(resvg_py.svg_to_bytes(plain))))
    with Listener() as outside:
        documents = [
            code.replace("LINK", str(link))
            for link in (file, file.as_uri(), outside.url)
            for code in (
                '<image href="LINK" width="8" height="8"/>',
                '<image xlink:href="LINK" width="8" height="8"/>',
                '<image xmlns:a="http://www.w3.org/1999/xlink" a:href="LINK" width="8" height="8"/>',  # noqa: E501
                '<filter id="f"><feImage href="LINK"/></filter><rect width="8" height="8" filter="url(#f)"/>',  # noqa: E501
            )
        ]
        assert all(map(is_blank, renderers.svg(documents, 8)))
        assert renderers.svg([f'<!DOCTYPE a [<!ENTITY e SYSTEM "{file}">]>&e;'], 8) == [None]
    assert not outside.visits


def test_an_svg_that_takes_too_long_draws_nothing(monkeypatch):
    workers = renderers.Workers("perstep.envs.visual.renderers:_drawn", 1.0, 1)
    monkeypatch.setattr(renderers, "_workers", lambda: workers)
    slow = '<filter id="f"><feTurbulence numOctaves="9999999"/></filter>'
    slow += '<rect width="128" height="128" filter="url(#f)"/>'
    assert [bool(p) for p in renderers.svg([HALF, slow, HALF], 128)] == [True, False, False]
    assert renderers.svg([HALF], 128)[0]
    workers.close()


@needs_chromium
def test_a_page_is_scored_by_its_elements():
    bars = [f'<div style="height:32px;background:{colour}"></div>' for colour in ("red", "blue")]
    reply = f"<body>{bars[0]}<script>document.body.remove()</script>{bars[1]}</body>"
    info = started(WebPage(), {"code": "".join(bars)}).step(reply)[4]
    assert [score for _, score in gains(reply, info)] == pytest.approx([0.5, 0, 0.5])
    assert info["success"]


@needs_chromium
def test_a_page_loads_no_file_and_no_url(tmp_path):
    Image.new("RGB", (64, 64), "red").save(file := tmp_path / "secret.png")
    with Listener() as outside:
        documents = [
            code.replace("LINK", link)
            for link in (file.as_uri(), outside.url)
            for code in (
                '<img src="LINK">',
                '<iframe src="LINK"></iframe>',
                '<body style="background:url(LINK)">',
                '<link rel="stylesheet" href="LINK"><link rel="preconnect" href="LINK">',
                '<meta http-equiv="refresh" content="0;url=LINK">',
            )
        ]
        drawn = renderers.html(documents, 64)
    assert all((255, 0, 0) not in {c for _, c in picture.getcolors(4096)} for picture in drawn)
    assert not outside.visits


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"prompt": "a cat"}, "either an image, or the code"),
        ({"image": "none.png"}, "task 1: cannot read none.png"),
        ({"code": "<rect"}, "task 1: its code draws nothing"),
    ],
)
def test_a_bad_task_is_named_before_a_run(task, cause):
    with pytest.raises(perstep.InputError, match=cause):
        Svg().preflight([task])


def test_a_picture_of_any_shape_is_a_target(tmp_path):
    Image.new("RGB", (40, 20)).save(tmp_path / "wide.jpg")
    env = started(Svg(folder=tmp_path), {"image": "wide.jpg"})
    assert env.step('<rect y="32" width="128" height="64"/>')[4]["outcome"] == 1
    assert pictures.closeness(Image.new("RGB", (1, 1)), Image.new("RGB", (1, 1), "white")) == -1
