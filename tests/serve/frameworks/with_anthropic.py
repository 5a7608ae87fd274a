"""Anthropic's SDK: a loop by hand, the streaming helper, the tool runner, and parsed output."""

import anthropic
from pydantic import BaseModel

client = anthropic.Anthropic()


class Place(BaseModel):
    city: str


@anthropic.beta_tool
def find(order: str) -> str:
    """Say where an order is."""
    return f"{order}: Oslo"


def run(task):
    messages = [{"role": "user", "content": task["question"]}]
    asked = {"model": "claude-sonnet-4-6", "max_tokens": 200, "system": "Find it."}
    asked |= {"thinking": {"type": "adaptive"}, "cache_control": {"type": "ephemeral"}}
    if task["api"] == "runner":
        runner = client.beta.messages.tool_runner(
            **asked, messages=messages, tools=[find], stream=task["streams"]
        )
        return "Oslo" in runner.until_done().content[-1].text
    asked |= {"messages": messages, "tools": [find.to_dict()]}
    while (reply := ask(task, asked)).stop_reason == "tool_use":
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": find.call(block.input)}
            for block in reply.content
            if block.type == "tool_use"
        ]
        messages += [reply.to_param(), {"role": "user", "content": results}]
    if task["output"] == "schema":
        return reply.parsed_output == Place(city="Oslo")
    return "Oslo" in reply.content[-1].text


def ask(task, asked):
    if task["output"] == "schema":
        return client.messages.parse(**asked, output_format=Place)
    if not task["streams"]:
        return client.messages.create(**asked)
    with client.messages.stream(**asked) as stream:
        return stream.get_final_message()
