"""Documents, as corpora and multi-hop tasks spell them, and a BM25 index of their passages."""

import logging
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from perstep.core.console import progress, stderr
from perstep.core.episode import canonical
from perstep.core.errors import InputError, log, needs_extras
from perstep.core.files import read_text
from perstep.formats.storage.rows import values_in
from perstep.formats.values import nested

TEXT_FILES = (".txt", ".md", ".rst")

_TEXT = ("text", "contents", "content", "paragraph_text", "sentences", "passage")
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, where a character is a word
_TERM = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]{{1,100}}")
_ACCENT = re.compile("[\u0300-\u036f]")
_SENTENCE_END = re.compile(r"[.!?\u3002][\"')\]\u201d]*$")
_indexing = Lock()


class Document(NamedTuple):
    """A text, and the names by which a task may call it."""

    title: str
    text: str
    id: str = ""

    def __str__(self) -> str:
        return f"{self.title}: {self.text}" if self.title else self.text


class Index:
    """Passages, each a document or a piece of one, ranked by Lucene's BM25."""

    def __init__(self, documents: Iterable[Document], words: int) -> None:
        with needs_extras():
            import bm25s
        self._named: dict[tuple[str, ...], list[int]] = defaultdict(list)
        logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets DEBUG for itself
        numbers: dict[str, int] = {}  # equal passages are one
        for title, text, id_ in documents:
            for piece in split(text, words):
                number = numbers.setdefault(str(Document(title, piece)), len(numbers))
                for name in {(title, text), (title,), (id_,)} - {("",)}:
                    self._named[name].append(number)
        self.passages = list(numbers)
        if not any(tokens := list(map(terms, self.passages))):
            raise InputError("there is no text to search")
        self._bm25 = bm25s.BM25()
        self._bm25.index(tokens, show_progress=False)

    def search(self, query: str, count: int) -> list[int]:
        """Return the best passages that share a word with the query. Ties go to the earlier."""
        if not (known := [term for term in terms(query) if term in self._bm25.vocab_dict]):
            return []
        scores = self._bm25.get_scores(known)
        hits = np.flatnonzero(scores > 0)
        return list(hits[np.argsort(-scores[hits], kind="stable")[:count]].tolist())

    def locate(self, document: Document) -> list[int]:
        """Return the passages of this very document, or else of those with its title or id."""
        found = self._named.get((document.title, document.text))
        return list(dict.fromkeys(found or self._named.get((document.title,), [])))


def terms(text: str) -> list[str]:
    """Return a text's words without case or accents."""
    return _TERM.findall(_ACCENT.sub("", unicodedata.normalize("NFKD", text.casefold())))


def split(text: str, words: int) -> Iterator[str]:
    """Yield all of a text in pieces of at most `words` words, ending with a sentence if one can."""
    found, start = list(_WORD.finditer(text)), 0
    while left := len(found) - start:
        end = len(found)
        if left > words:
            even = start + math.ceil(left / math.ceil(left / words))  # leaves no stub at the end
            ends = range(start + words // 2 + 1, start + words + 1)
            stops = [i for i in ends if _SENTENCE_END.search(found[i - 1][0])]
            end = min(stops, key=lambda i: abs(i - even), default=even)
        yield text[found[start].start() : found[end - 1].end()]
        start = end


def paragraphs_in(value: Any) -> list[Document]:
    """Read a task's paragraphs: one text, a list of documents, or a list for each of their keys."""
    value = nested(value)
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return list(map(document_of, value if isinstance(value, list) else [value]))


def document_of(value: Any) -> Document:
    """Read a text, a pair of a title and sentences, or an object with a text."""
    match value:
        case str():
            return Document("", value)
        case [str() as title, str() | list() as text]:
            return Document(title, _joined(text))
        case dict() if keys := [key for key in _TEXT if key in value]:
            cells = value.get("title"), value[keys[0]], value.get("id", value.get("_id"))
            return Document(*map(_joined, cells))
    raise ValueError(f"expected a text, or an object with 'text', got {value!r:.80}")


def corpus_index(source: str | Path, words: int) -> Index:
    """Return the index of a folder, a file or a data set. A process builds it once."""
    with _indexing:
        return _corpus_index(str(source), words)


@lru_cache(maxsize=256)
def task_index(documents: tuple[Document, ...], words: int) -> Index:
    """Return the index of one task's paragraphs, which the episodes of its group share."""
    return Index(documents, words)


@lru_cache(maxsize=4)
def _corpus_index(source: str, words: int) -> Index:
    try:
        documents = list(_read(source))
        if len(documents) > 10_000:
            stderr.print(f"Indexing {len(documents):,} documents")
        return Index(documents, words)
    except InputError as error:
        raise InputError(f"env.corpus: {error}") from error


def _read(source: str) -> Iterator[Document]:
    path = Path(source).expanduser()
    if path.is_dir() and not any(path.glob("*/state.json")) and not (path / "state.json").exists():
        files = [file for file in sorted(path.rglob("*")) if _is_visible(file, path)]
        texts = [file for file in files if file.suffix.lower() in TEXT_FILES]
        if others := [file.name for file in files if file.suffix.lower() not in TEXT_FILES]:
            log.warning(
                f"{source}: only {', '.join(TEXT_FILES)} files are searched. "
                f"Left out {len(others)}, such as {others[0]}."
            )
        yield from _text_files(texts, path)
    elif path.is_file() and path.suffix.lower() in TEXT_FILES:
        yield from _text_files([path], path.parent)
    else:
        yield from _rows(source)


def _is_visible(file: Path, folder: Path) -> bool:
    return file.is_file() and not any(part[0] == "." for part in file.relative_to(folder).parts)


def _text_files(files: Sequence[Path], folder: Path) -> Iterator[Document]:
    with progress("Reading", len(files)) as advance:
        for path in files:
            name = path.relative_to(folder)
            yield Document(name.with_suffix("").as_posix(), read_text(path), name.as_posix())
            advance()


def _rows(source: str) -> Iterator[Document]:
    """A row is a document, or a task that carries some."""
    for number, row in enumerate(values_in(source), 1):
        carried = isinstance(row, dict) and (row.get("paragraphs") or row.get("context"))
        try:
            yield from paragraphs_in(carried) if carried else [document_of(row)]
        except ValueError as error:
            raise InputError(f"{source}, row {number}: {error}") from error


def _joined(text: Any) -> str:
    if isinstance(text, list):
        return " ".join(filter(None, (canonical(sentence).strip() for sentence in text)))
    return "" if text is None else canonical(text)
