"""Time and memory of reading logs, beside bare JSON parsing of the same file in the same run.

python benchmarks/read_speed.py [--steps 100000 1000000] [--json]
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from perstep.formats.reading import ReadSettings, stream

STEPS_EACH = 20
RESULT = "Order shipped on Monday; two items are still at the depot. " * 3


def turns(episode):
    for step in range(STEPS_EACH):
        name = f"call_{episode}_{step}"
        function = {"name": "look_up", "arguments": json.dumps({"order": step})}
        calls = [{"id": name, "type": "function", "function": function}]
        yield (
            {"role": "assistant", "content": None, "tool_calls": calls},
            {"role": "tool", "tool_call_id": name, "content": RESULT},
        )


def record(layout, episode):
    opening = [{"role": "user", "content": f"Where is order {episode}?"}]
    if layout == "perstep":
        steps = [{"action": action, "observation": [seen]} for action, seen in turns(episode)]
        return {"task": episode // 4, "messages": opening, "steps": steps, "outcome": episode % 2}
    messages = opening + [message for pair in turns(episode) for message in pair]
    return {"task_id": episode // 4, "messages": messages, "reward": episode % 2}


def write(path, layout, steps):
    """Write one record a line. In an array, commas and brackets go around them."""
    is_array = layout == "chat array"
    with path.open("w") as file:
        file.write("[\n" * is_array)
        for episode in range(steps // STEPS_EACH):
            print("," * (is_array and episode > 0) + json.dumps(record(layout, episode)), file=file)
        file.write("]\n" * is_array)


def measure(path):
    """Run in a fresh process, so that the peak is this reading's."""
    start = time.process_time()
    steps = sum(len(episode.steps) for episode in stream(path, ReadSettings()))
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.process_time()
    with path.open() as file:
        for line in file:
            json.loads(line.lstrip(",[]").strip() or "0")
    return {
        "steps": steps,
        "file_mb": round(path.stat().st_size / 2**20),
        "microseconds_per_step": round(seconds / steps * 1e6, 1),
        "ratio_to_json": round(seconds / (time.process_time() - start), 1),
        "peak_mb": round(peak / 2 ** (20 if sys.platform == "darwin" else 10)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--json", action="store_true", help="print one object")
    arguments = parser.parse_args()
    results = {}
    fresh = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, fresh:
        for layout in ("perstep", "chat", "chat array"):
            for steps in arguments.steps:
                write(path := Path(folder) / "log", layout, steps)
                results.setdefault(layout, []).append(row := fresh.submit(measure, path).result())
                if not arguments.json:
                    print(f"{layout:11}", *(f"{name} {value:<8}" for name, value in row.items()))
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
