"""Demonstrations for `--env search`, from a file's gold answers: search once, and then answer.

python benchmarks/search_demonstrations.py QUESTIONS.json OUT.jsonl
"""

import argparse
import json

import perstep
from perstep.core.protocols import Action
from perstep.envs.search import Search
from perstep.rollout.data import read_rows


def demonstration(name, row):
    env = Search(results=2, passage_words=60)
    question, info = env.reset(seed=0, options={"task": row})
    function = {"name": "search", "arguments": json.dumps({"query": question}, ensure_ascii=False)}
    call = {"id": "call_0_0", "type": "function", "function": function}
    [found], *_ = env.step(Action("", [call]))
    searching = {
        "action": {"role": "assistant", "content": "", "tool_calls": [call]},
        "observation": [{"role": "tool", "tool_call_id": call["id"], "content": found}],
    }
    return perstep.Episode(
        task=name,
        messages=[
            {"role": "system", "content": info["system"]},
            {"role": "user", "content": question},
        ],
        tools=info["tools"],
        steps=[searching, {"action": f"<answer>{info['reference']['answer']}</answer>"}],
        outcome=1,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions")
    parser.add_argument("out")
    given = parser.parse_args()
    perstep.write([demonstration(*row) for row in read_rows(given.questions)], given.out)
