"""Scripted teachers. Each gets its work right only once it is told what it is meant to be told."""

import json
import re

from helpers import ROOT

SPECS = ROOT / "examples/shop_apis.json"
ARGUMENTS = {
    "find_customer": {"email": "a@example.com"},
    "latest_order": {"customer_id": 7},
    "cancel_order": {"order_id": 9},
}


def simulator(prompt, _=None):
    """A user who names the tools that it wants, and tools whose first draft is empty."""
    if "You are a person" in prompt:
        return "Please: " + " ".join(re.findall(r'\{"name":"(\w+)"', prompt))
    result = {"customer_id": 7, "order_id": 9, "status": "sent", "cancelled": True}
    return f"```json\n{json.dumps(result)}\n```" if "required property" in prompt else "{}"


def clerk(prompt, _=None):
    """Calls each wanted tool, at first with an argument that it does not take."""
    wanted, _, since = prompt.rpartition("Please: ")[2].partition("\n")
    if not (left := wanted.split()[since.count('"status"') :]):
        return "Done."
    is_told = "'sloppy' was unexpected" in since.rpartition('"status"')[2]
    arguments = ARGUMENTS[left[0]] | ({} if is_told else {"sloppy": True})
    call = {"name": left[0], "arguments": json.dumps(arguments)}
    return {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]}


def writer(prompt, seed):
    if "Say what makes it so" in prompt:
        return "Be brief." if "<reply>" in prompt else "Ask plainly."
    if "Ask plainly." in prompt:
        return f"Question {seed}?"
    number = re.search(r"Question (\d+)", prompt)[1]
    return f"Polished answer {number}." if "Be brief." in prompt else f"Answer {number}."
