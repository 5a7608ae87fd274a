"""A run's model carries a card, loads as the run says, and goes to a hub and back."""

import base64
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

import perstep
from perstep.cli import show_model
from perstep.core.errors import InputError
from perstep.core.settings import READOUT
from perstep.engine import loading
from perstep.evaluate.success import Evaluation
from perstep.trainer.model_card import card
from perstep.trainer.run_folder import RunFolder

from helpers import ROOT

TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant] "


@pytest.fixture(scope="module")
def trained(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    (folder / "mine.jinja").write_text(TEMPLATE)
    return perstep.train(
        env=f"{ROOT}/examples/thermostat.py:Thermostat",
        model=model_folder,
        out=folder / "run",
        updates=1,
        tasks=4,
        eval_episodes=6,
        learning_rate=0.01,
        chat_template=folder / "mine.jinja",
        instructions="A trade secret.",
    )


@pytest.fixture
def run(trained, tmp_path):
    """A copy of the run, as if its base were a model of the hub."""
    copy = shutil.copytree(trained.out, tmp_path / "run")
    file = copy / "adapter" / "adapter_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "a/base"})
    )
    return copy


def test_the_card_gives_the_result_and_nothing_of_this_machine(trained):
    text = (trained.out / "adapter" / "README.md").read_text()

    assert huggingface_hub.ModelCard(text).data.library_name == "peft"
    assert f"| This model | {trained.after} | 6 |" in text
    assert f"| Before training | {trained.before} | 6 |" in text
    assert "`thermostat.py:Thermostat` for 1 update " in text
    assert "further instructions" in text
    assert not any(
        word in text for word in ("trade secret", str(ROOT), str(trained.out.parents[1]))
    )


def test_the_card_names_the_tasks_and_gives_each_reward(trained, run):
    (run / "config.toml").write_text('env = {name = "prompts", data = "/home/me/sums.parquet"}')
    before = Evaluation(success=None, interval=(0, 1), episodes=6, score=0, rewards={"right": 0.25})
    after = before.model_copy(update={"rewards": {"right": 0.5}})
    summary = trained.model_copy(update={"before": before, "after": after, "collapsed": False})

    text = card(RunFolder(run), summary, run / "adapter")

    assert "on `sums.parquet` in the environment `prompts` for" in text
    assert "| Model | Return | `right` | Episodes |" in text
    assert f"| This model | {after} | 0.500 | 6 |" in text


def test_the_card_of_a_run_that_fell_back_to_its_start_claims_no_training(trained):
    start = Evaluation(success=0, interval=(0, 0.4), episodes=6, score=0)
    last = Evaluation(success=None, interval=(-3, -1), episodes=6, score=-2)
    fallen = {"before": start, "best": start, "after": last, "best_update": 0, "collapsed": True}

    text = card(RunFolder(trained.out), trained.model_copy(update=fallen), trained.out / "adapter")

    assert "for 0 updates" in text
    assert "the one that the run started from" in text
    assert "| Model | Return | Episodes |" in text
    assert "| Before training | 0.000 | 6 |" in text


def test_the_line_that_is_printed_loads_the_trained_model_with_its_template(trained, capsys):
    show_model.uses(trained.out)
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("To load")]
    ids = torch.tensor([[5, 6, 7]])

    stock = eval(line.partition(": ")[2])

    ours = loading.load(str(trained.out), torch.float32)[0]
    torch.testing.assert_close(stock(ids).logits, ours(ids).logits)
    with ours.disable_adapter():
        assert not torch.allclose(stock(ids).logits, ours(ids).logits)
    assert (
        transformers.AutoTokenizer.from_pretrained(trained.out / "adapter").chat_template
        == TEMPLATE
    )


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's API as an upload of small files and a download need."""

    def do_POST(self):
        body, repo = self.rfile.read(int(self.headers["content-length"])), self.server.repo
        if self.path.endswith("/repos/create"):
            repo.setdefault("private", json.loads(body).get("visibility") == "private")
            self.reply({"url": f"{huggingface_hub.constants.ENDPOINT}/me/mine"})
        elif "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply({"files": [file | plain for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines())][1:]
            repo["files"] = {file["path"]: base64.b64decode(file["content"]) for file in files}
            url = f"{huggingface_hub.constants.ENDPOINT}/me/mine/commit/{'a' * 40}"
            self.reply({"commitUrl": url, "commitOid": "a" * 40})
        else:
            self.reply({})

    def do_GET(self):
        repo = self.server.repo
        names = list(repo.get("files", ()))
        if "/tree/" in self.path:
            self.reply([{"type": "file", "path": n, "size": 1, "oid": "b" * 40} for n in names])
        elif self.path.startswith("/api/"):
            files = [{"rfilename": name} for name in names]
            self.reply(
                {"id": "me/mine", "private": repo["private"], "sha": "a" * 40, "siblings": files}
            )
        else:
            self.reply(repo["files"][Path(self.path).name])

    do_HEAD = do_GET

    def reply(self, content):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.send_header("etag", hashlib.sha1(body).hexdigest())
        self.send_header("x-repo-commit", "a" * 40)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def repo(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.repo, url = {}, f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    yield server.repo
    server.shutdown()
    server.server_close()
    loading._hub_adapter.cache_clear()


def test_an_adapter_goes_up_privately_with_a_card_and_comes_back_by_name(cli, run, repo):
    (run / "adapter" / "README.md").unlink()  # as in a run of an earlier release

    status, out, errors = cli(f"push {run} me/mine")

    assert (status, repo["private"]) == (0, True), errors
    assert out.strip().endswith("/me/mine")
    assert repo["files"] == {path.name: path.read_bytes() for path in (run / "adapter").iterdir()}
    assert (
        huggingface_hub.ModelCard(repo["files"]["README.md"].decode()).data.base_model == "a/base"
    )
    back = Path(loading.locate("me/mine"))
    assert loading.base_of(str(back)) == "a/base"
    assert (back / "chat_template.jinja").read_text() == TEMPLATE


def test_a_public_repository_gets_nothing_unless_that_is_asked_for(run, repo):
    repo["private"] = False
    with pytest.raises(InputError, match="is public"):
        perstep.push(run, "me/mine")
    assert "files" not in repo

    perstep.push(run, "me/mine", public=True)
    assert "README.md" in repo["files"]


def test_what_nobody_could_load_is_not_pushed(trained, run, repo, tmp_path):
    reward = (run / "adapter").rename(run / "reward")
    (reward / READOUT).write_text(json.dumps({"reference": str(tmp_path)}))
    with pytest.raises(InputError, match="from a model of the hub"):
        perstep.push(run, "me/mine")
    with pytest.raises(InputError, match="merge=true"):
        perstep.push(trained.out, "me/mine")
    with pytest.raises(InputError, match="not the folder of a finished run"):
        perstep.push(tmp_path, "me/mine")
    assert repo == {}
