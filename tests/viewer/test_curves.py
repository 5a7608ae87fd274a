"""The curves of runs, in real Chromium."""

import csv
import json
import threading
from pathlib import Path

import pytest

import perstep
from perstep.evaluate.curve_plot import draw
from perstep.trainer.run_folder import RunFolder

from games import Echo

pytestmark = pytest.mark.slow

expect = pytest.importorskip("playwright.sync_api").expect


def downloaded(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    with Path(download.value.path()).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def values_at(page, label, presses):
    """Move along a chart with the keyboard, and return what shows its values there."""
    (chart := page.get_by_label(label, exact=True)).blur()
    for _ in range(presses):
        chart.press("ArrowRight")
    return expect(page.locator(".tip:visible"))


def test_runs_are_overlaid_and_followed_live(page, serve, run):
    (first, update), (second, update_second) = run("a"), run("b", method="grpo")
    update_second(1)
    page.goto(serve(first, second) + "#view=curves")
    success, tables = page.get_by_label("Success by update"), page.locator("#curves table")
    expect(success.locator(".interval")).to_have_count(2)
    expect(tables.last.locator("td")).to_have_text(["method", "graph", "grpo"])
    update(1, held_out={"success": 0.9, "interval": [0.6, 0.98], "episodes": 10})
    expect(tables.first).to_contain_text("90% (60% to 98%)")
    expect(success.locator("polygon")).to_have_count(1)
    expect(success.locator(".interval")).to_have_count(3)
    tables.get_by_role("checkbox").last.click()
    expect(success.locator(".interval")).to_have_count(2)
    success.click(position={"x": success.bounding_box()["width"] - 20, "y": 50})
    expect(page.locator(".row")).to_have_count(4)
    assert "update=1" in page.url


def test_smoothing_zoom_scale_axis_and_download(page, address, run):
    folder, update = run("a")
    formulas = {"=1+1": 1, ' @x,"y"': -2}
    for number, loss in enumerate([100, 1.23456789, 0.01, 10], 1):
        update(number, loss=loss, episodes=4, tokens=1000 * number, seconds=2, **formulas)
    page.goto(address(folder) + "#view=curves")
    values_at(page, "loss by update", 2).to_contain_text("Update 2 1.23456789")
    page.get_by_label("Smoothing").fill("0.5")
    values_at(page, "loss by update", 2).to_contain_text("1.23456789 (smoothed 34.2)")
    page.get_by_label("Smoothing").fill("0")
    page.get_by_label("Log scale").check()
    expect(page.get_by_label("loss by update").locator("text[text-anchor=end]")).to_have_text(
        ["0.01", "1", "100"]
    )
    page.get_by_label("X axis").select_option("tokens")
    values_at(page, "loss by tokens", 3).to_contain_text("6,000 tokens")

    box = page.get_by_label("loss by tokens").bounding_box()
    page.mouse.move(box["x"] + 56 + (box["width"] - 70) / 2, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"], box["y"] + 50)
    page.mouse.up()
    page.mouse.move(0, 0)
    page.reload()
    values_at(page, "loss by tokens", 1).to_contain_text("6,000 tokens")
    page.get_by_role("button", name="Reset zoom").click()
    expect(page.get_by_role("button", name="Reset zoom")).to_be_disabled()
    values_at(page, "loss by tokens", 1).to_contain_text("1,000 tokens")

    rows = downloaded(page)
    losses = [(row["tokens"], row["value"]) for row in rows if row["metric"] == "loss"]
    assert losses == [("1000", "100"), ("3000", "1.23456789"), ("6000", "0.01"), ("10000", "10")]
    assert {("'=1+1", "1"), ('\' @x,"y"', "-2")} < {(row["metric"], row["value"]) for row in rows}


def test_a_nan_is_marked_and_what_is_broken_costs_only_itself(page, serve, run):
    (first, update), (second, update_second) = run("a"), run("b")
    update_second(1, loss=5)
    (second / "config.toml").write_text("method = ")
    for number, loss in enumerate([1, 2, float("nan"), 4, float("inf")], 1):
        update(number, loss=loss)
        with (first / "metrics.jsonl").open("a") as file:
            print(
                ["{", "[]", '{"update": 2, "held_out": 3}', '{"update": NaN}', ""][number - 1],
                file=file,
            )
    page.goto(serve(first, second) + "#view=curves")
    expect(page.locator("#curves .problem")).to_contain_text(
        ["line 2 of", "config.toml cannot be read"]
    )
    loss = page.locator("figure", has=page.get_by_label("loss by update"))
    expect(loss.locator("figcaption")).to_contain_text("NaN, Infinity")
    expect(loss.locator(".not-finite")).to_have_count(2)
    expect(loss.locator("polyline")).to_have_count(3)  # none crosses the NaN
    values_at(page, "loss by update", 3).to_contain_text("NaN")


def test_a_seed_that_lags_or_is_nan_is_left_out_of_the_mean(page, serve, run, tmp_path):
    for seed, losses in enumerate([[1, 2, 3], [3, float("nan")], [5]]):
        folder, update = run(f"many/graph/seed-{seed}")
        (folder / "config.toml").write_text(f'method = "graph"\nseed = {seed}')
        for number, loss in enumerate(losses, 1):
            update(number, loss=loss)
    page.goto(serve(tmp_path / "many") + "#view=curves")
    values_at(page, "loss by update", 1).to_contain_text("3 (−1.97 to 7.97 · mean of 3)")  # noqa: RUF001
    values_at(page, "loss by update", 2).to_contain_text("2 (mean of 1 · a seed has NaN)")
    page.get_by_label("Average seeds").uncheck()
    expect(page.get_by_label("loss by update").locator("g")).to_have_count(3)


def test_a_real_training_is_followed_resumed_and_averaged_as_compare_does(
    page, serve, model_folder, tmp_path, monkeypatch
):
    from matplotlib.figure import Figure

    given = {"env": Echo, "model": model_folder, "method": "grpo", "updates": 3, "tasks": 2}
    given |= {"eval_episodes": 7, "eval_every": 1, "learning_rate": 0.01, "dtype": "float32"}
    out, append = tmp_path / "runs" / "seed-0", RunFolder.append
    is_waiting, may_go_on = threading.Event(), threading.Event()

    def crash_after_the_second(folder, row):
        append(folder, row | {"doomed": 1} if row["update"] == 2 else row)
        is_waiting.set()
        assert may_go_on.wait(120)
        if row["update"] == 2:
            raise MemoryError

    def train():
        with pytest.raises(MemoryError):
            perstep.train(out=out, **given)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "append", crash_after_the_second)
        (training := threading.Thread(target=train)).start()
        try:
            assert is_waiting.wait(120)
            page.goto(serve(out) + "#view=curves")
            expect(page.locator("#curves table").first).to_contain_text("1 of 3")
        finally:
            may_go_on.set()
            training.join()
    perstep.train(out=out, resume=True)
    expect(page.locator("#curves table").first).to_contain_text("at update 3")
    rows = downloaded(page)
    assert "doomed" not in {row["metric"] for row in rows}
    times = [(int(r["update"]), float(r["value"])) for r in rows if r["metric"] == "seconds"]
    assert times == [(row["update"], row["seconds"]) for row in RunFolder(out).rows()]

    perstep.train(out=out.with_name("seed-1"), seed=1, **given)
    comparison = perstep.compare(runs=[out.parent])
    (out.parent / "comparison.json").write_text(json.dumps({}))
    page.goto(serve(out.parent) + "#view=curves&x=tokens")
    expect(page.locator("#curves table").first).to_contain_text("grpo2 seeds")
    expect(page.locator("#curves table").first).not_to_contain_text("(-")
    wanted = ("grpo", "held out", comparison.measure.replace("return", "score").split()[-1])
    means = [r for r in downloaded(page) if (r["run"], r["tasks"], r["metric"]) == wanted]
    draw(comparison, axes := Figure().subplots(), "tokens")
    drawn = [float(row[key]) for row in means for key in ("tokens", "value")]
    assert drawn == pytest.approx(axes.lines[0].get_xydata().ravel().tolist())
    band = [float(row[end]) for end in ("low", "high") for row in means]
    outline = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert {round(end, 6) for end in band} == {round(end, 6) for end in outline.tolist()}
    assert any(row["low"] != row["high"] for row in means)
