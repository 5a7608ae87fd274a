"""The docs say what the code does."""

import re

import pytest

import perstep
from perstep.cli.docs import pages
from perstep.config.flat import gather
from perstep.config.resolve import resolve
from perstep.config.resume import FREE_ON_RESUME
from perstep.core.registry import PARTS
from perstep.core.settings import TrainSettings
from perstep.engine.support import ARCHITECTURES
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe_files import builtin

from helpers import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def page(name):
    return (ROOT / name).read_text()


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def test_lists_in_the_docs_are_whole():
    assert all(f"`{name}`" in page("docs/scaling.md") for name in ARCHITECTURES)
    assert all(f"`{name}`" in page("docs/training.md") for name in FREE_ON_RESUME)


def test_the_environment_shown_is_the_example():
    assert blocks("docs/environments.md", "python")[0] in page("examples/thermostat.py")


def test_the_config_and_the_record_shown_are_valid(tmp_path):
    (tmp_path / "a.toml").write_text(blocks("docs/training.md", "toml")[0])
    assert resolve(TrainSettings, gather(tmp_path / "a.toml", {})).make_env().size == 6
    (tmp_path / "a.jsonl").write_text(blocks("docs/logs.md", "json")[0].replace("\n", ""))
    assert perstep.read(tmp_path / "a.jsonl")[0].success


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


def test_every_setting_of_every_method_is_described():
    text = page("docs/reference/parts.md").partition("## What the settings mean")[2]
    text += page("docs/reference/settings.md")
    described = {key.rpartition(".")[2] for key in re.findall(r"^\| `([\w.]+)` \|", text, re.M)}
    parts = [Pipeline(recipe, learns=True).slots for recipe in builtin()]
    names = {key for slots in parts for slot in slots for key in slot.settings if key != slot.label}
    assert names - described - set(PARTS["objective"]) == set()


def test_every_setting_of_a_command_or_an_environment_is_described():
    assert [path.name for path in PAGES if "(undescribed)" in path.read_text()] == []


def test_errors_and_help_point_only_to_pages_that_exist():
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    assert set(re.findall(r"perstep docs ([\w/]+)`", source)) <= set(pages())
    assert re.findall(r"docs/\w+\.md", source) == []


@pytest.mark.parametrize(
    "command", "train compare run optimize serve export eval blame credit".split()
)
def test_help_shows_main_settings_and_names_a_guide(cli, command):
    status, out, _ = cli(f"{command} --help")
    guide = re.search(r"`perstep\s+docs\s+(\w+)`", out)[1]
    assert (status, "Main settings" in out) == (0, True)
    assert cli(f"docs {guide}")[1] == page(f"docs/{guide}.md")


def test_docs_lists_its_pages_and_names_the_nearest(cli):
    assert "reference/settings" in cli("docs")[1]
    assert "Did you mean 'training'?" in cli("docs trainin")[2]


@pytest.mark.parametrize(
    ("link", "file"),
    [
        ("settings", "reference/settings.md"),
        ("../logs.md#formats", "logs.md"),
        ("docs/reference/parts.md", "reference/parts.md"),
        ("episode.schema.json", "episode.schema.json"),
    ],
)
def test_docs_follows_a_link_as_a_page_writes_it(cli, link, file):
    assert cli(f"docs {link}")[1] == page(f"docs/{file}")


def test_a_user_with_no_checkout_is_led_to_the_examples(cli, tmp_path):
    assert "run `perstep examples`" in cli("blame examples/lake.jsonl")[2]
    assert cli("examples")[0] == 0
    assert "27 of 64" in cli("blame examples/lake.jsonl")[1]
    assert "perstep examples" not in cli("blame examples/sea.jsonl")[2]
    (edited := tmp_path / "examples" / "thermostat.py").write_text("mine")
    assert (cli("examples")[0], edited.read_text()) == (2, "mine")


def test_the_training_guide_runs(cli, tmp_path, model_folder):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for line in "".join(blocks("docs/training.md", "sh")[:2]).splitlines():
        tiny = f" --model {model_folder}" * ("--env" in line and "--model" not in line)
        status, _, errors = cli(line.removeprefix("perstep ") + tiny)
        assert status == 0, f"{line}: {errors}"
