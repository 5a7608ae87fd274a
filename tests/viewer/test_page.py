"""The page, in real Chromium."""

import json
import re

import pytest

import perstep
from perstep.core.steps import calls
from perstep.viewer import page as pages
from perstep.viewer.library import Library
from perstep.viewer.settings import ViewSettings

pytestmark = pytest.mark.slow

expect = pytest.importorskip("playwright.sync_api").expect

PIXEL = "data:image/gif;base64,R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="


@pytest.fixture
def saved(tmp_path):
    def call(*logs):
        library = Library(list(map(str, logs)), ViewSettings())
        library.read()
        pages.write(library, tmp_path / "page.html")
        return (tmp_path / "page.html").as_uri()

    return call


@pytest.fixture(params=["serve", "saved"])
def address(request):
    """Both sources of data must give the same page."""
    return request.getfixturevalue(request.param)


def titles(page):
    return expect(page.locator(".row .title"))


def test_the_list_leads_to_the_blamed_step_and_links_lead_back(page, address, write, trials):
    page.goto(address(write([{"id": "v", "steps": []}, *trials[::-1]])))
    titles(page).to_have_text(list("vzyxw"))
    page.keyboard.press("/")
    page.keyboard.type("émile")
    titles(page).to_have_text(list("zy"))
    page.fill("#q", "")
    page.select_option("#sort", "-score")
    titles(page).to_have_text(list("zyxwv"))
    page.select_option("#sort", "lowest")
    titles(page).to_have_text(list("wzyxv"))
    page.select_option("#show", "failure")
    titles(page).to_have_text(["w"])
    page.get_by_text("Went wrong at step 2").click()
    page.reload()
    titles(page).to_have_text(["w"])
    blamed = page.locator(".step.blamed[aria-current]")
    expect(blamed.locator(".blame")).to_contain_text(re.compile("2B.*9F"))
    expect(blamed.locator(".shade")).to_have_text(re.compile("credit .0.5"))
    expect(page.locator(".legend")).to_contain_text(
        "no advantages: colour is credit from the graph"
    )


def test_good_and_bad_steps_differ_in_colour_in_both_themes(page, saved, write):
    page.goto(saved(write([{"steps": [{"advantage": a} for a in (1, -1, 0)]}])))
    colours = []
    for _ in range(2):
        expect(page.locator(".card")).to_have_count(3)
        colour = "(cards) => cards.map((card) => getComputedStyle(card).backgroundColor)"
        colours += page.locator(".card").evaluate_all(colour)
        page.keyboard.press("d")
    assert len(set(colours)) == 6


def test_the_keys_cross_pages_and_list_themselves(page, address, write):
    page.goto(address(write({"id": n, "steps": [{}]} for n in range(51))) + "#episode=0::49")
    expect(page.locator(".row[aria-current] .title")).to_have_text("49")
    for key, title, rows in (("j", "50", 1), ("k", "49", 50)):
        page.keyboard.press(key)
        expect(page.locator(".heading h2")).to_contain_text(title)
        expect(page.locator(".row")).to_have_count(rows)
    page.keyboard.press("?")
    expect(page.get_by_text("The blamed step")).to_be_visible()


def test_rate_comment_edit_and_withdraw_by_keyboard(page, serve, write, trials):
    before = (log := write(trials)).read_bytes()
    page.goto(serve(log) + "#episode=0::0&step=2")
    step = page.locator(".step[aria-current]")
    expect(step).to_be_visible()
    page.keyboard.press("-")
    page.keyboard.press("c")
    page.get_by_label("Comment").fill("jk: wrong seat")
    page.keyboard.press("Control+Enter")
    expect(step.locator(".feedback")).to_contain_text("wrong seat")
    page.keyboard.press("e")
    page.get_by_label("Arguments").fill('{"seat": ')
    page.get_by_role("button", name="Save").click()
    expect(step.locator("textarea:invalid")).to_be_visible()
    page.get_by_label("Arguments").fill('{\n "seat": "2B,  aisle", "n": 12345678901234567891}')
    page.get_by_role("button", name="Save").click()
    expect(step.locator("del")).to_have_text("9F")

    [rating] = perstep.read(log)[0].steps[1].feedback
    assert (rating.source, rating.score, rating.text) == ("human", -1, "jk: wrong seat")
    arguments = {"seat": "2B,  aisle", "n": 12345678901234567891}
    assert calls(perstep.Step(action=rating.edit)) == [("book", arguments, "w")]
    expect(page.locator(".row").first).to_contain_text("1 rated")
    page.keyboard.press("x")
    expect(step.locator(".feedback")).to_have_count(0)
    assert (perstep.read(log)[0].steps[1].feedback, log.read_bytes()) == ([], before)


def test_a_page_in_one_file_says_that_it_cannot_rate(page, saved, write, trials):
    page.goto(saved(write(trials)))
    page.get_by_role("button", name="Bad").first.click()
    expect(page.locator(".problem").first).to_contain_text("run `perstep view` on the log")


def test_a_log_is_only_ever_text_and_fetches_nothing(page, address, serve, write, trials):
    text = "</script><!--<script>window.ran=1</script><img src=x onerror='window.ran=1'> $data"
    elsewhere = serve(write(trials, "other.jsonl")) + "picture.png"
    images = [{"type": "image_url", "image_url": {"url": url}} for url in (elsewhere, PIXEL)]
    call = {"function": {"name": text, "arguments": json.dumps({text: text})}}
    step = {
        "action": {"role": text, "content": text, "tool_calls": [call]},
        "observation": {"role": text, "content": images},
        "feedback": [{"source": text, "text": text, "edit": text[1:]}],
    }
    url, asked = address(write([{"id": text, "task": text, "steps": [step]}])), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(url)
    expect(page.locator(".action .text")).to_have_text(text)
    expect(page.locator("img")).to_have_attribute("src", PIXEL)
    expect(page.get_by_text(f"Image, not loaded: {elsewhere}")).to_be_visible()
    for key, shown in (("s", ".columns"), ("r", ".tree")):
        page.keyboard.press(key)
        expect(page.locator(shown)).to_contain_text(text)
    assert page.evaluate("window.ran") is None
    assert [one for one in asked if not one.startswith((url, "data:"))] == []


def test_spans_count_code_points_and_long_text_unfolds(page, saved, write):
    feedback = [{"source": "j", "score": -1, "span": [3, 8]}]
    step = {"action": "😀😀 wrong end", "observation": "a " * 900 + "tail", "feedback": feedback}
    page.goto(saved(write([{"steps": [step]}])))
    expect(page.locator("mark")).to_have_text("wrong")
    expect(page.locator(".step")).not_to_contain_text("tail")
    page.get_by_text("Show all 1,804 characters").click()
    expect(page.locator(".step")).to_contain_text("tail")


def test_trials_stand_side_by_side_and_merge_into_a_tree(page, address, write):
    def trial(name, actions, **keys):
        return {"id": name, "task": "t", "steps": [{"action": a} for a in actions], **keys}

    branch = trial("4", "??g", parent={"episode": "3", "shared": 2})
    page.goto(address(write([branch, trial("1", "abc"), trial("2", "abd"), trial("3", "aef")])))
    page.get_by_role("link", name="Side by side").click()
    expect(page.locator(".columns .action")).to_have_text(list("?aaa?bbegcdf"))
    page.get_by_role("link", name="Tree").click()
    expect(page.locator(".tree .said")).to_have_text(list("aefgbcd"))
    page.locator("a.node", has_text="d").click()
    expect(page.locator(".step[aria-current] .action")).to_have_text("d")


def test_runs_are_overlaid_and_followed_live(page, serve, run):
    (first, update), (second, update_second) = run("a"), run("b", method="grpo")
    update_second(1, loss=float("nan"))
    page.goto(serve(first, second))
    success = page.get_by_label("Success by update")
    expect(success.locator(".interval")).to_have_count(2)
    expect(page.locator("table").last.locator("td")).to_have_text(["method", "graph", "grpo"])
    update(1, held_out={"success": 0.9, "interval": [0.6, 0.98], "episodes": 10})
    expect(page.locator("table").first).to_contain_text("90% (60% to 98%)")
    expect(success.locator("polygon")).to_have_count(1)
    expect(success.locator(".interval")).to_have_count(3)
    page.get_by_role("checkbox").last.click()
    expect(success.locator(".interval")).to_have_count(2)
    success.click(position={"x": success.bounding_box()["width"] - 20, "y": 50})
    expect(page.locator(".row", has_text="update 1")).to_have_count(4)
    expect(page.locator(".row")).to_have_count(4)


def test_a_log_that_grows_or_breaks_keeps_what_is_being_typed(page, serve, write, trials):
    page.goto(serve(log := write(trials[:1])) + "#episode=0::0&step=1")
    page.get_by_role("button", name="Comment").first.click()
    page.get_by_label("Comment").fill("draft")
    with log.open("a") as file:
        file.write(f"{json.dumps(trials[1])}\nnot json\n")
    expect(page.locator(".notice.error")).to_contain_text("line 3")
    titles(page).to_have_text(list("wx"))
    expect(page.get_by_label("Comment")).to_have_value("draft")
    page.keyboard.press("Escape")
    expect(page.locator(".legend")).to_contain_text("credit from the graph method")


def test_a_narrow_window_shows_one_pane_at_a_time(page, saved, write, trials):
    page.set_viewport_size({"width": 380, "height": 700})
    page.goto(saved(write(trials)))
    page.locator(".row").first.click()
    expect(page.locator(".step.blamed")).to_be_visible()
    expect(page.locator("#rows")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    page.locator(".back").click()
    expect(page.locator("#rows")).to_be_visible()


def test_one_key_goes_through_the_steps_to_label_until_none_is_left(page, serve, write):
    def episode(name, *scores):
        steps = [{"action": f"{name}{x}", "meta": {"rm": x}} for x in scores]
        return {"id": name, "steps": steps}

    log = [episode("a", 0.9, 0.1), episode("b", 1.0), episode("c", -0.2, 0.8)]
    path = write(
        [e.model_dump() for e in perstep.judge(log, "to_label", scored_by="rm", max_marked=2)]
    )
    page.goto(serve(path))
    titles(page).to_have_text(list("abc"))
    for text, left in (("a0.1", "c"), ("c-0.2", "")):
        page.keyboard.press("l")
        expect(page.locator(".step[aria-current]")).to_contain_text(text)
        page.keyboard.press("-")
        titles(page).to_have_text(list(left))
    rated = [s.text for e in perstep.read(path) for s in e.steps if s.feedback[1:]]
    assert rated == ["a0.1", "c-0.2"]
