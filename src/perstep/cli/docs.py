"""`perstep docs`: the manual, wherever perstep is installed."""

from pathlib import Path
from typing import Annotated

import typer

from perstep.cli.options import app
from perstep.core import prompts
from perstep.core.errors import unknown

_PACKAGE = Path(__file__).parents[1]


def pages() -> dict[str, Path]:
    """Return each page by name. A wheel holds the manual, and a checkout has it beside `src`."""
    folder = next(p for p in (_PACKAGE / "docs", _PACKAGE.parents[1] / "docs") if p.is_dir())
    found = sorted([*folder.glob("*.md"), *folder.glob("reference/*.md")])
    named = {page.relative_to(folder).with_suffix("").as_posix(): page for page in found}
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
            title = path.read_text("utf-8").splitlines()[0].lstrip("# ")
            print(f"{name:24}{title}")
    elif page.removesuffix(".md") in known:
        print(known[page.removesuffix(".md")].read_text("utf-8"), end="")
    else:
        raise unknown("page", page, known)
