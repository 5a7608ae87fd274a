"""The `perstep` command."""

import inspect
import io
import logging
import sys
from itertools import pairwise
from pathlib import Path

from perstep.cli import (  # noqa: F401 (each adds its commands)
    audit,
    compare,
    credit,
    describe,
    docs,
    evaluate,
    export,
    judge,
    methods,
    optimize,
    push,
    run,
    scan,
    serve,
    train,
    view,
)
from perstep.cli.options import app
from perstep.config.terms import SHARED, refuse_foreign
from perstep.core.console import stderr
from perstep.core.errors import InputError, log


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(f"warning: {record.getMessage()}", style="yellow")


def main() -> None:
    """Run a command. Bad input exits with 2 and one message."""
    log.handlers = [_Warnings()]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal that is not UTF-8 must not crash us
    try:
        _refuse_foreign_flags(sys.argv[1:])
        app(prog_name="perstep")
    except InputError as error:
        _stop(str(error), 2)
    except OSError as error:
        _stop(f"{error.filename}: {error.strerror}" if error.filename else str(error), 2)
    except FloatingPointError as error:
        _stop(str(error), 1)


def _refuse_foreign_flags(words: list[str]) -> None:
    """TRL's settings are flags, as `--num_generations 8`, and verl's are words, as `data.x=1`."""
    if words[:1] != ["train"]:
        return
    flags = inspect.signature(train.train).parameters.keys() - {"config"}
    given = (
        word.lstrip("-+").partition("=")[0].replace("-", "_")
        for before, word in pairwise(words)
        if word.startswith("--") or ("=" in word and not before.startswith("--"))
    )
    names = [name for name in given if name not in flags]
    refuse_foreign([name for name in names if name not in SHARED], on_log="--data" in words)
    if settings := [f"--set {name}=VALUE" for name in names if name in SHARED]:
        raise InputError(f"a setting has no flag of its own: write {' '.join(settings)}")


def _stop(cause: str, status: int) -> None:
    stderr.print(f"error: {cause}", style="red")
    if "examples/" in cause and not Path("examples").exists():
        stderr.print("To get the manual's examples, run `perstep examples`.")
    sys.exit(status)
