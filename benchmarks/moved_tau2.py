"""Play the same conversations in `tau2 run` and in `perstep run --env tau2`, and compare them.

A server on loopback stands in for all three models. It replays the agent's and the user's messages
from one of tau2-bench's results files, while tau2 runs the tools and scores the result afresh. As
the judge of assertions it decides by a hash of its prompt, so any change in that prompt would show.

    python benchmarks/moved_tau2.py RESULTS.json --checkout tau2-bench --json
"""

import argparse
import ast
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import zlib
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path

import perstep
from perstep.core.episode import canonical
from perstep.core.steps import action_message, calls, observation_messages

MARK = re.compile(r"\(conversation (\d+)\)")  # ends the user's first words, which tasks may share
LAST_WORDS = {"assistant": "Is there anything else?", "user": "###STOP###"}


def scenario(task):
    """Return the texts that the simulated user's prompt has for a task."""
    given = task["user_scenario"]
    told = given["instructions"]
    texts = [given.get("persona"), *(told.values() if isinstance(told, dict) else [told])]
    return tuple(" ".join(text.split()) for text in texts if text)


def overlap(task, run):
    """Return the share of expected calls that a task and a run's checks have in common."""
    expected = (task.get("evaluation_criteria") or {}).get("actions") or []
    checked = [check["action"] for check in run["reward_info"].get("action_checks") or []]
    a, b = ({canonical([c["name"], c["arguments"]]) for c in side} for side in (expected, checked))
    return len(a & b) / len(a | b) if a | b else 1.0


def replayable(runs, tasks):
    """Give each task the messages of one run. Some files number their tasks otherwise.

    Of tasks that the user's prompt does not tell apart, one is kept.
    """
    pairs = sorted(
        product(tasks, runs),
        key=lambda pair: (overlap(*pair), pair[0]["id"] == pair[1]["task_id"]),
        reverse=True,
    )
    chosen, used = {}, set()
    for task, run in pairs:
        if scenario(task) not in chosen and run["task_id"] not in used:
            chosen[scenario(task)] = task, run["messages"][1:]
            used.add(run["task_id"])
    return list(chosen.values())


def gist(message):
    made = [(call.name, call.arguments) for call in calls(message)]
    return message["role"], (message.get("content") or "").strip(), made


class StandIn(ThreadingHTTPServer):
    """`asked` has what each conversation's models were sent."""

    request_queue_size = 128

    def __init__(self, runs):
        super().__init__(("127.0.0.1", 0), Handler)
        self.runs, self.asked = runs, defaultdict(list)
        self.scenarios = [scenario(task) for task, _ in runs]
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reply(self, body):
        messages, role = body["messages"], {"agent": "assistant", "user": "user"}.get(body["model"])
        number = self.conversation(messages, role)
        request = json.dumps([role, list(map(gist, messages)), body.get("tools")], sort_keys=True)
        self.asked[number].append(zlib.crc32(request.encode()))
        if not role:
            return {"content": verdicts(messages[-1]["content"])}
        own = [message for message in self.runs[number][1] if message["role"] == role]
        turn = sum(message["role"] == "assistant" for message in messages) - (role == "assistant")
        if turn >= len(own):
            return {"content": LAST_WORDS[role]}
        content, made = own[turn]["content"], own[turn].get("tool_calls")
        if role == "user" and not made and all(m.get("tool_calls") for m in own[:turn]):
            content += f" (conversation {number})"
        # No text is null, as OpenAI and perstep send it. The judge's prompt would show "" apart.
        return {"content": content or None, "tool_calls": made and list(map(as_call, made))}

    def conversation(self, messages, role):
        if role != "user":
            return int(MARK.search(json.dumps(messages))[1])
        prompt = " ".join(messages[0]["content"].split())
        fitting = [n for n, texts in enumerate(self.scenarios) if all(t in prompt for t in texts)]
        return max(fitting, key=lambda number: len("".join(self.scenarios[number])))


def as_call(call):
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
    return {"id": call["id"], "type": "function", "function": function}


def verdicts(prompt):
    """Pass about seven assertions in eight."""
    results = [
        {
            "expectedOutcome": assertion,
            "reasoning": "The stand-in decides by a hash.",
            "metExpectation": zlib.crc32(f"{assertion}{prompt}".encode()) % 8 > 0,
        }
        for assertion in ast.literal_eval(prompt.rpartition("expectedOutcomes:")[2].strip())
    ]
    return json.dumps({"results": results})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send({"data": [{"id": name} for name in ("agent", "user", "judge")]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message = {"role": "assistant"} | self.server.reply(body)
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        self.send({"id": "c", "object": "chat.completion", "model": "gpt-4.1", "choices": [choice]})

    def send(self, answer):
        data = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def in_tau2(python, domain, runs, folder):
    """Its judge is always OpenAI's, so OpenAI's address is set to the stand-in's."""
    with StandIn(runs) as server:
        variables = {"OPENAI_BASE_URL": server.url, "OPENAI_API_BASE": server.url}
        variables |= {"OPENAI_API_KEY": "unused", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        command = [python / "bin/tau2", "run", "--domain", domain, "--save-to", folder / "tau2"]
        command += ["--agent-llm", "openai/agent", "--user-llm", "openai/user"]
        command += ["--task-ids", *(task["id"] for task, _ in runs)]
        subprocess.run(command, env=os.environ | variables, stdout=sys.stderr, check=True)
        server.shutdown()
    return folder / "tau2/results.json", server.asked


def in_perstep(python, domain, runs, folder, is_whole):
    """A part of the domain's tasks is given as `env.data`."""
    (data := folder / "tasks.json").write_text(json.dumps([task for task, _ in runs]))
    with StandIn(runs) as server:
        settings = {"python": python, "domain": domain}
        settings |= {"user": f"{server.url}#user", "judge": f"{server.url}#judge"}
        settings |= {"split": "base"} if is_whole else {"data": data}
        command = [sys.executable, "-m", "perstep", "run", "--env", "tau2"]
        command += ["--model", f"{server.url}#agent", "--out", folder / "perstep.jsonl"]
        command += [f"--set=env.{name}={value}" for name, value in settings.items()]
        subprocess.run([*command, "--set=concurrency=8"], stdout=sys.stderr, check=True)
        server.shutdown()
    return folder / "perstep.jsonl", server.asked


def transcript(episode):
    turns = ([action_message(step), *observation_messages(step)] for step in episode.steps)
    return [gist(message) for turn in [episode.messages, *turns] for message in turn][1:]


def compare(results, checkout, python, tasks, folder):
    published = json.loads(results.read_text())
    domain = published["info"]["environment_info"]["domain_name"]
    today = json.loads((checkout / "data/tau2/domains" / domain / "tasks.json").read_text())
    runs = replayable(published["simulations"], today)[:tasks]
    our_log, we_asked = in_perstep(python, domain, runs, folder, len(runs) == len(today))
    their_log, they_asked = in_tau2(python, domain, runs, folder)
    ours = {episode.task: episode for episode in perstep.read(our_log)}
    pairs = [(theirs, ours[theirs.task]) for theirs in perstep.read(their_log)]
    return {
        "domain": domain,
        "episodes": len(pairs),
        "successes_in_tau2": sum(a.outcome == 1 for a, _ in pairs),
        "successes_in_perstep": sum(b.outcome == 1 for _, b in pairs),
        "equal_transcripts": sum(transcript(a) == transcript(b) for a, b in pairs),
        "equal_requests": sum(asked == we_asked[number] for number, asked in they_asked.items()),
        "equal_statuses": sum(a.status == b.status for a, b in pairs),
        "largest_score_difference": max(abs(a.outcome - b.outcome) for a, b in pairs),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path, help="A results file of tau2-bench.")
    parser.add_argument("--checkout", type=Path, required=True, help="tau2-bench's repository.")
    parser.add_argument("--python", type=Path, help="Its virtual environment, if not its .venv.")
    parser.add_argument("--tasks", type=int, help="Play only so many.")
    parser.add_argument("--out", type=Path, help="A new folder in which to keep both logs.")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.out or Path(scratch)).absolute()
        folder.mkdir(exist_ok=not args.out)
        python = args.python or args.checkout / ".venv"
        figures = compare(args.results, args.checkout, python, args.tasks, folder)
    lines = (f"{name.replace('_', ' ')}: {value}" for name, value in figures.items())
    print(json.dumps(figures) if args.json else "\n".join(lines))


if __name__ == "__main__":
    main()
