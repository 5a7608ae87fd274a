"""`perstep view --out`."""

from pathlib import Path

from perstep.core.outputs import claim

SECRET = "Zx81Qw7Lm3Np5Rt9Vb2Yc4Hd6Jf0KgAa"
KEY = f"sk-{SECRET}"


def test_a_file_is_replaced_only_by_force_and_by_one_command(cli):
    (out := Path("a.html")).write_text("mine")
    status, _, errors = cli("view log.jsonl --out a.html")
    assert (status, "--force" in errors) == (2, True)
    with claim(out, force=True):
        assert cli("view log.jsonl --out a.html --force")[0] == 2
    assert out.read_text() == "mine"
    assert cli("view log.jsonl --out a.html --force")[0] == 0
    assert out.read_text().startswith("<!doctype")


def test_the_page_is_no_more_readable_than_any_of_its_logs(cli, write, trials):
    write(trials, "private.jsonl").chmod(0o600)
    assert cli("view log.jsonl private.jsonl --out a.html")[0] == 0
    assert Path("a.html").stat().st_mode & 0o777 == 0o600


def test_credentials_are_masked_and_counted_unless_they_are_kept(cli, write, run):
    step = {"action": f"use {KEY}", "feedback": [{"source": "j", "edit": "use it"}]}
    cut_by_the_preview = {"role": "user", "content": f"{'.' * 145} {KEY}"}
    write([{"messages": [cut_by_the_preview], "steps": [step]}], "keys.jsonl")
    folder, _ = run("a")
    with (folder / "config.toml").open("a") as file:
        file.write(f'\n[env]\napi_key = "{SECRET}"')
    status, _, errors = cli("view keys.jsonl a --out a.html")
    assert (status, "masked 2 credentials" in errors) == (0, True)
    assert SECRET[:8].lower() not in Path("a.html").read_text().lower()
    assert cli("view keys.jsonl --out b.html --set keep_credentials=true")[0] == 0
    assert KEY in Path("b.html").read_text()
