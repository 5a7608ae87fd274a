"""The `perstep` command."""

import logging
import sys

from perstep.cli.commands import app
from perstep.console import stderr
from perstep.errors import InputError, log


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(f"warning: {record.getMessage()}", style="yellow")


def main() -> None:
    """Run a command. Bad input exits with 2 and one message."""
    log.handlers = [_Warnings()]
    try:
        app(prog_name="perstep")
    except (InputError, OSError, FloatingPointError) as error:
        is_file_error = isinstance(error, OSError) and error.filename
        cause = f"{error.filename}: {error.strerror}" if is_file_error else error
        stderr.print(f"error: {cause}", style="red")
        sys.exit(1 if isinstance(error, FloatingPointError) else 2)
