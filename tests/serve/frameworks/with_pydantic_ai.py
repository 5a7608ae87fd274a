"""Pydantic AI, over its OpenAI chat, Responses and Anthropic models."""

from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput, ToolOutput

MODELS = {
    "chat": "openai-chat:gpt-4.1",
    "responses": "openai-responses:gpt-4.1",
    "messages": "anthropic:claude-sonnet-4-6",
    "thinking": "anthropic:claude-sonnet-4-6",
}


class Place(BaseModel):
    city: str


def find(order: str) -> str:
    """Say where an order is."""
    return f"{order}: Oslo"


async def run(task):
    outputs = {"text": str, "schema": NativeOutput(Place), "tool": ToolOutput(Place, name="Place")}
    thinking = {"anthropic_thinking": {"type": "adaptive"}} if task["api"] == "thinking" else {}
    agent = Agent(
        MODELS[task["api"]],
        instructions="Find it.",
        tools=[find],
        output_type=outputs[task["output"]],
        model_settings=thinking,
    )
    if task["streams"]:
        async with agent.run_stream_events(task["question"]) as events:
            *_, last = [event async for event in events]
        output = last.result.output
    else:
        output = (await agent.run(task["question"])).output
    return "Oslo" in output if task["output"] == "text" else output == Place(city="Oslo")
