"""Play a `verifiers` environment with `vf-eval` and with perstep, and compare their scores.

    python benchmarks/moved_verifiers.py mastermind --python ~/vf --args '{"code_length": 2}'

Both call one stand-in on loopback, whose reply depends on the conversation alone. It knows the
tasks' answers, and gives right, nearly right and wrong ones. `vf-eval` uploads nothing here. A
taskset's harness and runtime are those that perstep defaults to, unless `--args` names others.
"""

import argparse
import json
import os
import random
import re
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import perstep
from perstep.rollout.data import row_of
from perstep.serve.harnesses.verifiers import Verifiers
from perstep.serve.interpreter import activated, executable

LOCAL = {"runtime": {"type": "subprocess"}, "harness": {"id": "null"}}


def text_of(messages):
    return "\n".join(message.get("content") or "" for message in messages)


def reply(request, rows):
    """Call a tool once if there is one, and then answer in the form that the prompt asks for."""
    messages = request["messages"]
    seen = text_of(messages)
    chance = random.Random(seen)
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if request.get("tools") and not results and chance.random() < 0.8:
        tool = request["tools"][0]["function"]
        value = next(iter(re.findall(r'"([^"]+)"', seen)), "1")
        arguments = json.dumps(dict.fromkeys(tool["parameters"].get("required", []), value))
        call = {"name": tool["name"], "arguments": arguments}
        return {"content": "", "tool_calls": [{"id": "c", "type": "function", "function": call}]}
    prompts = [row.get("prompt") or "" for row in rows]
    prompts = [prompt if isinstance(prompt, str) else prompt[-1]["content"] for prompt in prompts]
    fitting = [row for row, prompt in zip(rows, prompts, strict=True) if prompt in seen]
    answer = results[-1] if results else str(chance.choice(fitting or rows).get("answer", ""))
    if request.get("tools") and not results:
        answer = "unknown"
    answer = chance.choice([answer, answer, answer[::-1], answer[: len(answer) // 2] + "0"])
    if tags := re.findall(r"<(\w+)>", seen):
        return {"content": f"<{tags[-1]}>{answer}</{tags[-1]}>"}
    forms = {"####": f"#### {answer}", "boxed": f"\\boxed{{{answer}}}"}
    return {"content": next((form for mark, form in forms.items() if mark in seen), answer)}


@contextmanager
def stand_in(rows):
    """Yield a server's URL, and the list to which it adds each conversation with its reply."""
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(json.dumps({"data": [{"id": "stand-in"}]}))

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            message = {"role": "assistant"} | reply(request, rows)
            tools = [tool["function"]["name"] for tool in request.get("tools") or []]
            heard.append(json.dumps([text_of(request["messages"]), tools, message]))
            calls = [call | {"index": 0} for call in message.get("tool_calls", [])]
            choice = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
            usage = {"prompt_tokens": len(heard[-1]), "completion_tokens": 1}
            body = {"id": "c", "created": 0, "model": "stand-in"}
            body["usage"] = usage | {"total_tokens": sum(usage.values())}
            if request.get("stream"):
                choice["delta"] = message | ({"tool_calls": calls} if calls else {})
                body |= {"object": "chat.completion.chunk", "choices": [choice]}
                self.send(f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n", "text/event-stream")
            else:
                body |= {"object": "chat.completion", "choices": [choice | {"message": message}]}
                self.send(json.dumps(body))

        def send(self, text, kind="application/json"):
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", heard
        finally:
            server.shutdown()


def vf_eval(python, arguments, results):
    """Run `vf-eval`, and return the records of the file that it wrote."""
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [Path(executable(python)).with_name("vf-eval"), *arguments, "--output-dir", folder],
            env=activated(python, os.environ),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise SystemExit(f"vf-eval failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        return list(map(json.loads, next(Path(folder).rglob(results)).read_text().splitlines()))


def their_v1(id, python, args, url, count):
    env = args | {"taskset": args.get("taskset", {}) | {"id": id}}
    env["agent"] = LOCAL | args.get("agent", {})
    client = {"base_url": url, "api_key_var": "NO_KEY"}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
        json.dump({"env": env, "client": client, "model": "stand-in"}, config)
        config.flush()
        arguments = ["@", config.name, "--no-push", "--no-rich", "-n", str(count), "-c", "2"]
        episodes = vf_eval(python, arguments, "traces.jsonl")
    for episode in sorted(episodes, key=lambda episode: episode["task"]["data"]["idx"]):
        [trace] = episode["traces"]
        rewards = trace["rewards"]
        total = sum(reward["score"] * reward["weight"] for reward in rewards.values())
        yield {"": total} | trace["metrics"] | {name: rewards[name]["score"] for name in rewards}


def their_v0(id, python, args, url, count):
    arguments = [id, "--env-args", json.dumps(args), "--model", "stand-in"]
    arguments += ["--api-base-url", url, "--api-key-var", "NO_KEY"]
    arguments += ["--num-examples", str(count), "--rollouts-per-example", "1"]
    arguments += ["--save-results", "--disable-tui", "--disable-env-server"]
    for row in sorted(vf_eval(python, arguments, "results.jsonl"), key=lambda r: r["example_id"]):
        yield {"": row["reward"]} | row["metrics"]


def compare(id, python, args, count):
    """Return how far the two differ, in the reward and in each of its parts."""
    env = {"id": id, "python": executable(python), "args": args, "limit": count}
    train, held_out = Verifiers(**env).task_splits()
    rows = held_out or train  # as `vf-eval` chooses
    env |= {"name": "verifiers", "split": "eval" if held_out else "train"}
    key, play = ("example_id", their_v0) if "example_id" in rows[0] else ("idx", their_v1)
    with stand_in(rows) as (url, heard):
        episodes = perstep.run(env=env, model=url, tasks=len(rows), concurrency=2)
        our_requests = sorted(heard)
        heard.clear()
        theirs = list(play(id, python, args, url, len(rows)))
    if failed := [episode.reason for episode in episodes if episode.outcome is None]:
        raise SystemExit(f"{len(failed)} episodes have no score: {failed[0]}")
    by_task = {episode.task: episode for episode in episodes}
    episodes = [by_task[row_of(row).name] for row in sorted(rows, key=lambda row: row[key])]
    ours = [{"": e.score} | {part.source: part.score for part in e.feedback} for e in episodes]
    pairs = list(zip(ours, theirs, strict=True))
    return {
        "transcripts": len(pairs),
        "steps": len(our_requests),
        "same_transcripts": our_requests == sorted(heard),
        "parts": sorted(theirs[0].keys() - {""}),
        "distinct_scores": len({scores[""] for scores in theirs}),
        "mean_score": sum(scores[""] for scores in theirs) / len(theirs),
        "largest_difference": max(abs(a[name] - b[name]) for a, b in pairs for name in a | b),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("id", help="the environment, as vf-eval takes it")
    parser.add_argument("--python", required=True, help="the virtual environment that has it")
    parser.add_argument("--args", type=json.loads, default={}, help="env.args, as JSON")
    parser.add_argument("--tasks", type=int, default=20)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    result = compare(options.id, options.python, options.args, options.tasks)
    lines = (f"{name.replace('_', ' ')}: {value}" for name, value in result.items())
    print(json.dumps(result) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
