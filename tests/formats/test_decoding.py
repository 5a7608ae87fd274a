"""Every reader takes a file however it was saved, and names one that it cannot read."""

import gzip

import pytest

import perstep
from perstep import InputError
from perstep.core import files
from perstep.formats import ratings
from perstep.judges.llm.options import LARGEST_FILE, text_or_file
from perstep.rollout.data import read_rows

SAVED = {
    "plain": str.encode,
    "marked": lambda text: text.encode("utf-8-sig"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}
LOG = '{"task": "é", "steps": [{"action": "go"}]}\n'
READERS = {
    "a.md": ("é\n", lambda path: text_or_file(path).removesuffix("\n")),
    "a.toml": ('a = "é"\n', lambda path: files.read_toml(path)["a"]),
    "a.json": ('"é"\n', files.read_json),
    "a.jsonl": ('"é"\n', lambda path: next(files.json_lines(path))[1]),
    "a.txt": ("é\n", lambda path: read_rows(path)[0].data),
    "a.csv": ("q;a\né;1\n", lambda path: read_rows(path)[0].data["q"]),
    "log": (LOG * 2, lambda path: perstep.read(path)[0].task),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", READERS)
def test_every_reader_takes_every_way_of_saving(tmp_path, name, saved):
    text, read = READERS[name]
    (tmp_path / name).write_bytes(SAVED[saved](text))
    assert read(tmp_path / name) == "é"


@pytest.mark.parametrize("name", READERS)
def test_every_reader_names_the_cause(tmp_path, name):
    text, read = READERS[name]
    damaged = gzip.compress(b"")[:10] + b"\xff" * 20
    for content, cause in [(text.encode("cp1252"), "not UTF-8"), (damaged, "decompressing")]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read(tmp_path / name)


def test_logs_that_were_joined_may_each_have_a_mark(tmp_path):
    (tmp_path / "log").write_bytes(SAVED["marked"](LOG) * 3)
    assert len(perstep.read(tmp_path / "log")) == 3


def test_the_limit_on_a_prompt_holds_after_gzip(tmp_path):
    (tmp_path / "a.md").write_bytes(gzip.compress(b"a" * (LARGEST_FILE + 1)))
    with pytest.raises(InputError, match="longer than"):
        text_or_file(tmp_path / "a.md")


@pytest.mark.parametrize("saved", SAVED)
def test_ratings_that_were_saved_again_are_read_and_never_spoilt(tmp_path, saved):
    (log := tmp_path / "log").write_text(LOG, "utf-8")
    [mark] = ratings.fingerprints(perstep.read(log)[0])
    ratings.append(ratings.Entry(step=0, fingerprint=mark, score=1), log)
    ratings.sidecar(log).write_bytes(SAVED[saved](ratings.sidecar(log).read_text()))
    later, can_grow = ratings.Entry(step=0, fingerprint=mark, score=0), saved in ("plain", "marked")
    if can_grow:
        ratings.append(later, log)
    else:
        with pytest.raises(InputError, match="save it as plain UTF-8"):
            ratings.append(later, log)
    assert perstep.read(log)[0].steps[0].feedback[0].score == (0 if can_grow else 1)
