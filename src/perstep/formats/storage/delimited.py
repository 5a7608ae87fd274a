"""CSV and its kin, for logs and for a user's data: the delimiter, the header and each row."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO, NamedTuple

from perstep.core import files
from perstep.core.decoding import head

DELIMITERS = ",\t;|"

Row = dict[str, str | None]


class Layout(NamedTuple):
    """How a table is written."""

    delimiter: str
    titles: int = 0  # rows above the header that are not blank
    is_spaced: bool = False  # spaces after a delimiter are no part of a cell


def layout_of(file: IO[bytes], delimiters: str = DELIMITERS, *, is_log: bool) -> Layout | None:
    """Find the highest, then widest, header of two or more names, best with cells below it.

    A log is known by its columns, so it may have titles of several cells. In other data such a row
    is the header, since to skip it could turn the first row of a ragged table into names.
    """
    csv.field_size_limit(files.MAX_LINE_BYTES)
    sample = head(file, 2**20).decode(errors="replace")
    if "\0" in sample.partition("\n")[0]:
        return None
    choices = []
    for delimiter in delimiters:
        reader = csv.reader(io.StringIO(sample, ""), delimiter=delimiter, skipinitialspace=is_log)
        rows = list(islice(filter(_filled, reader), 20))
        widths = Counter(len(row) for row in rows if _filled(row) > 1 or not is_log)
        for titles, row in enumerate(rows[:6]):
            if _filled(row) < 2 or (usual := widths.most_common(1)[0][0]) < 2:
                continue
            are_names = all(len(name) < 100 and "\n" not in name for name in row)
            if not is_log or (are_names and len(row) >= usual):
                is_spaced = is_log or all(name.startswith(" ") for name in row[1:])
                is_followed = any(len(below) > 1 for below in rows[titles + 1 : titles + 2])
                rank = is_followed, -titles, len(row)
                choices.append((rank, Layout(delimiter, titles, is_spaced)))
                break
    return max(choices, key=lambda choice: choice[0])[1] if choices else None


def rows(
    file: IO[bytes], layout: Layout, rename: Callable[[str], str] = str
) -> Iterator[tuple[str, Row | ValueError | None]]:
    """Yield each row's place and cells, of which an empty one is None. A title is None too."""
    header: list[str] = []
    line, (delimiter, titles, is_spaced) = 1, layout
    with io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="") as text:
        reader = csv.reader(text, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
        try:
            for cells in reader:
                where, line = f"line {line}", reader.line_num + 1
                if not any(map(str.strip, cells)):
                    continue
                if header:
                    yield where, _row(header, cells)
                elif titles:
                    titles -= 1
                    yield where, None
                else:
                    header = [rename(cell.strip()) for cell in cells]
                    if twice := [name for name, n in Counter(header).items() if name and n > 1]:
                        yield where, ValueError(f"two columns are named {twice[0]!r}")
                        return
        except csv.Error as error:
            cause = f"not valid CSV: {error}; nothing after it can be read"
            yield f"line {line}", ValueError(cause)


def _row(header: list[str], cells: list[str]) -> Row | ValueError:
    if any(header[len(cells) :]) or any(map(str.strip, cells[len(header) :])):
        return ValueError(f"read as a table, it has {len(cells)} cells under {len(header)} columns")
    text = "".join(header + cells)
    try:
        text.encode()
    except UnicodeEncodeError:
        return ValueError("the text is not UTF-8; save the file as 'CSV UTF-8'")
    if "\r" in text:
        cells = [cell.replace("\r\n", "\n") for cell in cells]
    return {name: cell or None for name, cell in zip(header, cells, strict=False) if name}


def _filled(cells: list[str]) -> int:
    """Count the cells that are not blank."""
    return sum(bool(cell.strip()) for cell in cells)
