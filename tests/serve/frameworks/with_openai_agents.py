"""The OpenAI Agents SDK, over Responses and Chat Completions."""

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool
from pydantic import BaseModel


class Place(BaseModel):
    city: str


@function_tool
def find(order: str) -> str:
    """Say where an order is."""
    return f"{order}: Oslo"


async def run(task):
    output = Place if task["output"] == "schema" else None
    agent = Agent(name="clerk", instructions="Find it.", tools=[find], output_type=output)
    chat = RunConfig(model_provider=OpenAIProvider(use_responses=False))
    config = chat if task["api"] == "chat" else None
    if task["streams"]:
        result = Runner.run_streamed(agent, task["question"], run_config=config)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, task["question"], run_config=config)
    return result.final_output == Place(city="Oslo") if output else "Oslo" in result.final_output
