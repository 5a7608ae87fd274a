"""The manual and its examples, wherever perstep is installed."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from perstep.cli.options import app
from perstep.cli.text import say
from perstep.core import prompts
from perstep.core.errors import InputError, unknown

_PACKAGE = Path(__file__).parents[1]
_CHECKOUT = _PACKAGE.parents[1]
_IS_WHEEL = (_PACKAGE / "docs").is_dir()
_DOCS = _PACKAGE / "docs" if _IS_WHEEL else _CHECKOUT / "docs"
_EXAMPLES = _DOCS / "examples" if _IS_WHEEL else _CHECKOUT / "examples"


def pages() -> dict[str, Path]:
    """Return each page by name."""
    found = sorted([*_DOCS.glob("*.md"), *_DOCS.glob("reference/*.md"), *_DOCS.glob("*.json")])
    named = {page.relative_to(_DOCS).as_posix().removesuffix(".md"): page for page in found}
    return named | {"prompts": prompts.BUILT_IN}


@app.command()
def docs(
    page: Annotated[
        str | None, typer.Argument(help="Such as `training` or `reference/settings`.")
    ] = None,
) -> None:
    """Print a page of the manual, or list the pages."""
    known = pages()
    if page is None:
        for name, path in known.items():
            title = path.read_text("utf-8").splitlines()[0].lstrip("#{ ")
            print(f"{name:24}{title}".rstrip())
        return
    linked = page.partition("#")[0].removeprefix("../").removeprefix("docs/").removesuffix(".md")
    if not (found := known.get(linked) or known.get(f"reference/{linked}")):
        raise unknown("page", page, known)
    print(found.read_text("utf-8"), end="")


@app.command()
def examples(
    folder: Annotated[Path, typer.Argument(help="A new folder.")] = Path("examples"),
) -> None:
    """Copy the logs, environments and scripts that the manual uses."""
    if folder.exists():
        raise InputError(f"{folder} exists: name a new folder, as in `perstep examples FOLDER`")
    shutil.copytree(_EXAMPLES, folder, ignore=shutil.ignore_patterns("__pycache__"))
    say(f"Wrote {folder}. Try: perstep blame {folder / 'lake.jsonl'}")
