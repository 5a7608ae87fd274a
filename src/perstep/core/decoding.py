"""From a file, however it was saved, to UTF-8. Every reader of a user's files begins here."""

import gzip
import io
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, cast

from perstep.core.errors import InputError

STDIN = Path("standard input")
UNREADABLE = (OSError, EOFError, UnicodeError, zlib.error)


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that can seek: without gzip, in UTF-8, and placed after any byte-order mark."""
    from charset_normalizer.utils import identify_sig_or_bom  # slow to import

    with ExitStack() as stack:
        file = sys.stdin.buffer if path is STDIN else stack.enter_context(path.open("rb"))
        if path is STDIN or not file.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
            file.seek(0)
        if head(file, 2) == b"\x1f\x8b":
            file = cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=file, mode="rb")))
        encoding, mark = identify_sig_or_bom(head(file, 4))
        if encoding in ("utf_16", "utf_32"):
            text = stack.enter_context(io.TextIOWrapper(file, encoding, newline=""))
            file = stack.enter_context(tempfile.TemporaryFile())
            file.writelines(chunk.encode() for chunk in iter(lambda: text.read(2**20), ""))
        file.seek(len(mark) if encoding == "utf_8" else 0)
        yield file


def head(file: IO[bytes], size: int) -> bytes:
    """Return a file's next bytes, and leave it where it was."""
    start, ahead = file.tell(), file.read(size)
    file.seek(start)
    return ahead


@contextmanager
def naming(path: str | Path) -> Iterator[None]:
    """Raise a failure to read as an `InputError` with the file's name and the cause."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"{path}: the text is not UTF-8; save it as UTF-8 ({error})") from error
    except UNREADABLE as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
