"""However a log is stored or saved, it reads the same; and a bad one is named."""

import csv
import gzip
import io
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import perstep
from perstep import InputError
from perstep.core import files
from perstep.formats.reading import ReadSettings, stream
from perstep.formats.storage import json_stream

if sys.version_info >= (3, 14):
    import zipfile
else:
    from backports.zstd import zipfile


def record(index, text='é, "x"\n\u2028😀', **keys):
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": '["a"]'}]
    return {"id": f"e{index}", "task_id": 7, "reward": index / 2, "messages": messages} | keys


RECORDS = [record(0), record(1), record(2)]


def lines(records, end="\n"):
    return "".join(json.dumps(one, ensure_ascii=False) + end for one in records)


def table(delimiter=",", spell=json.dumps):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(
        [RECORDS[0], *((r | {"messages": spell(r["messages"])}).values() for r in RECORDS)]
    )
    return text.getvalue()


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "log"

    def reading(content, **settings):
        path.write_bytes(as_bytes(content))
        return perstep.read(path, **settings)

    return reading


SAVED = {
    "array": json.dumps(RECORDS),
    "pretty": json.dumps(RECORDS, indent=2),
    "unindented": json.dumps(RECORDS, indent=0),
    "item a line": "[\n" + lines(RECORDS, ",\n") + "]",
    "pretty values": "".join(json.dumps(one, indent=1) for one in RECORDS),
    "run together": lines(RECORDS, ""),
    "arrays a line": lines([RECORDS[:1], RECORDS[1:]]),
    "windows": "\ufeff\r\n" + lines(RECORDS, "\r\n\r\n"),
    "windows array": "\ufeff" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"),
    "utf-16": lines(RECORDS, "\r\n").encode("utf-16"),
    "gzip": gzip.compress(lines(RECORDS).encode(), mtime=0),
    "gzip array": gzip.compress(json.dumps(RECORDS).encode(), mtime=0),
    "strings": lines(r | {"task_id": "7", "reward": f" {r['reward']}"} for r in RECORDS),
    "floats": lines(r | {"task_id": 7.0, "success": float("nan")} for r in RECORDS),
    "nulls": lines(r | {"tools": None, "error": None, "system": None} for r in RECORDS),
    "parquet": parquet(RECORDS),
    "parquet of text": parquet([r | {"messages": json.dumps(r["messages"])} for r in RECORDS]),
    "csv": table(),
    "tsv": table("\t"),
    "excel": "\ufeffResults;;;\r\n;;;\r\n" + table(";") + ";;;\r\n",
    "titled": table().replace("id,task_id,reward,messages", "ID,Task ID, Reward,MESSAGES"),
    "title of two cells": "Run 3, Monday\n" + table(),
    "header again": table().replace("e2,", "id,task_id,reward,messages\r\ne2,"),
    "pandas": table(spell=repr),
}
BAD = {
    "line 17: reward: expected a number": json.dumps([record(0), record(1, reward="x")], indent=1),
    r"line 1, item 2: messages\[0\]: expected a": json.dumps([record(0), {"messages": [3]}]),
    "line 19: not valid JSON": json.dumps(RECORDS, indent=1).replace('"e1",', '"e1"'),
    "line 3: reward: expected a number, got '0,5'": table().replace("0.5", '"0,5"'),
    "line 4: .* 3 cells under 4 columns": table().replace("e2,", ""),
    "line 3: the text is not UTF-8": table().replace("e1", "é").encode("cp1252"),
    r"line 1: .*byte \d+ is not UTF-8": lines([record(0, "é")] * 2).encode("cp1252"),
    "row 2: reward: .* finite": parquet([record(0), record(1, reward=float("inf"))]),
    "no message has 'content'.*'say'": json.dumps({"messages": [{"role": "ai", "say": "a"}] * 2}),
    r"fields.records='\*'. Each has 'q'": json.dumps({task: {"q": 1} for task in "abcd"}),
    "not valid Parquet": parquet(RECORDS)[:-9],
    r"unknown layout.*'run.log.\*.who'.*fields.messages=PATH": '{"run": {"log": [{"who": 1}]}}',
    "line 1: not valid JSON: the file ends": json.dumps(record(0))[:-5],
    "recursion limit": '{"messages": [], "a":' + "[" * 300 + "]" * 300 + "}",
    "recursion limit exceeded": "[" * 10**5,
    "line 1: not valid JSON, nor Parquet": "Dear diary.",
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_reads_the_same(read, name):
    episodes = read(SAVED[name])
    assert episodes == read(lines(RECORDS))
    assert [(e.task, e.outcome, e.messages) for e in episodes] == [
        ("7", r["reward"], r["messages"][:1]) for r in RECORDS
    ]


@given(st.lists(st.text(min_size=1), min_size=1, max_size=4), st.integers(1, 40), st.booleans())
def test_an_array_reads_the_same_in_chunks_of_any_size(read, texts, chunk, escaped):
    records = [record(i, text, x=[-1.5e-7, True, None]) for i, text in enumerate(texts)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "CHUNK", chunk)
        assert read(json.dumps(records, indent=1, ensure_ascii=escaped)) == read(lines(records))


@pytest.mark.parametrize("name", ["array", "pretty", "pretty values", "windows"])
def test_a_file_cut_anywhere_in_its_last_record_keeps_the_rest(read, caplog, name):
    content = SAVED[name].encode()
    for end in range(content.rindex(b'"id"'), content.rindex(b"}")):
        caplog.clear()
        assert len(read(content[:end])) == 2
        assert "cut short" in caplog.text


@pytest.mark.parametrize("spell", [lines, json.dumps])
def test_a_cut_gzip_file_keeps_what_is_whole(read, caplog, spell):
    whole = gzip.compress(spell([record(index) for index in range(3000)]).encode())
    assert 2000 < len(read(whole[: len(whole) * 9 // 10])) < 3000
    assert "cut short" in caplog.text


@given(st.sampled_from(sorted(SAVED)), st.data(), st.binary(max_size=3), st.integers(0, 9))
def test_damaged_bytes_never_crash(read, name, data, inserted, lost):
    content = as_bytes(SAVED[name])
    start = data.draw(st.integers(0, len(content)))
    try:
        assert len(read(content[:start] + inserted + content[start + lost :])) <= len(RECORDS)
    except InputError as error:
        assert "log" in str(error)  # noqa: PT017


@pytest.mark.parametrize("message", BAD)
def test_a_bad_record_is_named(read, message):
    with pytest.raises(InputError, match=f"log[,:] .*{message}"):
        read(BAD[message])


def test_bad_records_can_be_skipped_and_are_counted(read, caplog, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_BYTES", 300)
    content = '{"id\n' + lines([RECORDS[0], 5, record(1, "x" * 999), {"messages": 1}, RECORDS[2]])
    assert [episode.id for episode in read(content, skip_bad=True)] == ["e0", "e2"]
    assert "skipped 4 bad records" in caplog.text
    with pytest.raises(InputError, match="every record is bad"):
        read(lines([{"messages": [1]}] * 2), skip_bad=True)


def test_half_an_emoji_is_spelled_out(read):
    [episode] = read(json.dumps(record(0, "\\ud83d 😀 \ud83d")))
    assert episode.messages[0]["content"] == "\\ud83d 😀 \\ud83d"


@pytest.mark.parametrize(("opening", "end"), [("", "\n"), ("[\n", ",\n")])
def test_reading_streams(tmp_path, opening, end):
    (tmp_path / "log").write_text(opening + lines(RECORDS[:1] * 50, end) + "}\n")
    episodes = stream(tmp_path / "log", ReadSettings())
    assert [next(episodes).id for _ in range(3)] == ["e0", "e0~2", "e0~3"]
    with pytest.raises(InputError, match="not valid JSON"):
        list(episodes)


def test_folders_globs_and_lists(tmp_path, caplog):
    logs = ["10.jsonl", "2.jsonl", "deep/1.txt", ".hidden", "old.feedback.jsonl"]
    others = {"LICENSE": "a, b\nc, d", "config.json": "{}", "job.log": "[INFO] a, b\nc"}
    for name, text in (dict.fromkeys(logs, lines([record(0, id=None)])) | others).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    assert [e.id for e in perstep.read(tmp_path)] == ["2/1", "10/1", "1/1"]
    assert caplog.text.endswith("(2): config.json, job.log\n")
    several = [tmp_path / "deep/1.txt", f"{tmp_path}/*.jsonl"]
    assert [e.id for e in perstep.read(several)] == ["1/1", "2/1", "10/1"]
    for name, cause in [("*.gz", "no file matches"), ("gone", "No such file")]:
        with pytest.raises(InputError, match=cause):
            perstep.read(tmp_path / name)


@pytest.mark.parametrize("name", ["gzip", "parquet", "windows"])
def test_standard_input(monkeypatch, name):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(as_bytes(SAVED[name]))))
    assert len(perstep.read("-")) == 3


def test_an_inspect_archive_in_zstd(read):
    sample = record(0, "attachment://a", attachments={"a": "hi"})
    endings = [{"scores": {"s": {"value": "P"}}}, {"error": {"message": "no sandbox"}}]
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("header.json", '{"eval": {"task": "t"}}')
        for epoch, ending in enumerate(endings):
            archive.writestr(f"samples/e0_epoch_{epoch}.json", json.dumps(sample | ending))
    scored, broken = read(file.getvalue())
    assert (scored.outcome, scored.messages[0]["content"], scored.group) == (0.5, "hi", "t/e0")
    assert (broken.status, broken.reason) == ("failed", "no sandbox")
