"""The docs say what the code does."""

import re

import pytest

import perstep
from perstep.config.flat import gather
from perstep.config.resolve import resolve
from perstep.config.resume import FREE_ON_RESUME
from perstep.core.episode import canonical
from perstep.core.settings import Compute, TrainSettings
from perstep.engine.support import ARCHITECTURES
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe_files import builtin

from helpers import ROOT, advantages, episode

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def page(name):
    return (ROOT / name).read_text()


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def test_every_setting_is_listed_with_its_default():
    config = resolve(TrainSettings, {"env": "games:Echo"})
    values = config.settings.model_dump() | config.method_settings
    listed = dict(
        re.findall(r"^\| `(\w+)` \| ?`?([^|`]*)`? \|", page("docs/settings.md"), re.MULTILINE)
    )
    expected = {
        key: "" if value in (None, ()) else canonical(value) for key, value in values.items()
    }
    wanted = {*listed, *TrainSettings.model_fields} - {"compute"}
    assert listed == {key: expected[key] for key in wanted}


def test_every_setting_of_every_method_is_described():
    text = "".join(path.read_text() for path in PAGES if path.name != "methods.md")
    names = {name for recipe in builtin() for name in Pipeline(recipe, learns=True).offered}
    assert {name for name in names if f"`{name}`" not in text} == set()


def test_lists_in_the_docs_are_whole():
    assert all(f"`{name}`" in page("docs/engine.md") for name in ARCHITECTURES)
    assert all(f"`{name}`" in page("docs/training.md") for name in FREE_ON_RESUME)
    assert all(f"| `{name}` |" in page("docs/compute.md") for name in Compute.model_fields)


def test_the_environment_shown_is_the_example():
    assert blocks("README.md", "python")[0] in page("examples/thermostat.py")


def test_the_config_and_the_record_shown_are_valid(tmp_path):
    (tmp_path / "a.toml").write_text(blocks("docs/settings.md", "toml")[0])
    assert resolve(TrainSettings, gather(tmp_path / "a.toml", {})).make_env().size == 6
    (tmp_path / "a.jsonl").write_text(blocks("docs/record.md", "json")[0].replace("\n", ""))
    assert perstep.read(tmp_path / "a.jsonl")[0].success


def test_the_estimator_and_the_recipe_shown_run(tmp_path):
    (tmp_path / "mine.py").write_text(
        blocks("docs/credit.md", "python")[1] + "keep_short = lambda log: log"
    )
    (tmp_path / "mine.toml").write_text(blocks("docs/credit.md", "toml")[0])
    assert advantages([episode(1, "sa"), episode(0, "sb")], f"{tmp_path}/mine.toml") == [
        [0.4, 0],
        [-0.4, 0],
    ]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", path.read_text())
    assert [target for target in targets if not (path.parent / target).exists()] == []


@pytest.mark.parametrize(
    ("command", "shown"), [("eval", "57.8%"), ("blame", "27 of 64"), ("export", "11 dpo rows")]
)
def test_the_commands_on_the_example_log_run(cli, command, shown):
    [line] = re.findall(
        rf"^perstep ({command} examples/lake.*?) +#", page("README.md"), re.MULTILINE
    )
    status, out, _ = cli(line.replace("examples/", f"{ROOT}/examples/"))
    assert status == 0
    assert shown in out


@pytest.mark.parametrize("user", ["developers", "engineers", "researchers"])
def test_each_users_page_runs_from_top_to_bottom(cli, tmp_path, model_folder, monkeypatch, user):
    monkeypatch.setattr("perstep.trainer.report.plot", lambda *_: None)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "mine.py").write_text("".join(blocks(name := f"docs/for-{user}.md", "python")))
    lines = "".join(blocks(name, "sh")).splitlines()
    assert len(lines) >= 3
    for line in lines:
        tiny = f" --model {model_folder}" * ("--env" in line and "--model" not in line)
        status, _, errors = cli(line.removeprefix("perstep ") + tiny)
        assert status == 0, f"{line}: {errors}"
