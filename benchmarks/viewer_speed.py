"""How soon `perstep view` answers on a long log, and how much memory it holds.

python benchmarks/viewer_speed.py [EPISODES]
"""

import json
import random
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from urllib.request import ProxyHandler, build_opener

WORDS = [f"word{n}" for n in range(2000)]
QUESTIONS = {
    "a page of the list": "episodes?page=1",
    "failures, worst step first": "episodes?show=failure&sort=lowest",
    "a search": "episodes?q=word1999+word1998",
    "an episode, with blame": "episode?key=0::0",
    "a group": "group?key=0::0",
}


def write_log(path: Path, episodes: int) -> None:
    """Write groups of 4 trials with 6 steps each, and no advantages."""
    draw = random.Random(0)

    def text() -> str:
        return " ".join(draw.choices(WORDS, k=10))

    with path.open("w") as file:
        for n in range(episodes):
            steps = [{"action": text(), "observation": text(), "state": t} for t in range(6)]
            outcome = float(n > 0 and draw.random() < 0.5)
            print(json.dumps({"task": n // 4, "steps": steps, "outcome": outcome}), file=file)


def timed(url: str) -> tuple[float, dict]:
    started = perf_counter()
    with build_opener(ProxyHandler({})).open(url) as response:
        answer = json.load(response)
    return perf_counter() - started, answer


def measure(log: Path) -> None:
    started = perf_counter()
    command = [sys.executable, "-m", "perstep", "view", str(log), "--no-open", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            api = server.stdout.readline().split()[2] + "api/"
            timed(api + "episodes")
            print(f"first page of the list: {perf_counter() - started:.1f} s")
            busy = []
            for phase in ("reading", "crediting"):
                while timed(api + "state")[1]["logs"][0]["phase"] == phase:
                    busy.append(timed(api + "episodes")[0])
                    sleep(1)
                print(f"done {phase}: {perf_counter() - started:.0f} s")
            print(f"a page of the list, meanwhile: {1000 * median(busy or [0]):.0f} ms")
            for name, question in QUESTIONS.items():
                print(f"{name}: {1000 * median(timed(api + question)[0] for _ in range(7)):.0f} ms")
        finally:
            server.send_signal(signal.SIGINT)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"CPU: {used.ru_utime + used.ru_stime:.0f} s; peak memory: {used.ru_maxrss / 1e3:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_log(log := Path(folder, "log.jsonl"), int(sys.argv[1]) if sys.argv[1:] else 100_000)
        print(f"log: {log.stat().st_size / 1e6:.0f} MB")
        measure(log)
