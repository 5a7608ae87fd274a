"""A check with partial credit and corrective text: write a sentence with the given words.

    perstep run --env retry --set env.check=examples/sentences.py:check \
        --set env.data=examples/sentences.jsonl
"""

import re


def check(reply, words, most):
    """`words` and `most` are columns of the task."""
    said = re.findall(r"\w+", reply.lower())
    faults = [f'The word "{word}" is missing.' for word in words if word not in said]
    if len(said) > most:
        faults.append(f"It has {len(said)} words, and may have {most}.")
    return 1 - len(faults) / (len(words) + 1), " ".join(faults)
