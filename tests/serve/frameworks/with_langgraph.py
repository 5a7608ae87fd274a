"""LangChain's agent, which is a LangGraph graph, over ChatOpenAI and ChatAnthropic."""

from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

MODELS = {
    "chat": ChatOpenAI(model="gpt-4.1"),
    "responses": ChatOpenAI(model="gpt-4.1", use_responses_api=True),
    "messages": ChatAnthropic(model="claude-sonnet-4-6"),
    "thinking": ChatAnthropic(model="claude-sonnet-4-6", thinking={"type": "adaptive"}),
}


class Place(BaseModel):
    city: str


def find(order: str) -> str:
    """Say where an order is."""
    return f"{order}: Oslo"


def run(task):
    outputs = {"schema": ProviderStrategy(Place), "tool": ToolStrategy(Place)}
    output = outputs.get(task["output"])
    graph = create_agent(
        MODELS[task["api"]], [find], system_prompt="Find it.", response_format=output
    )
    given = {"messages": [{"role": "user", "content": task["question"]}]}
    if task["streams"]:
        events = graph.stream(given, stream_mode=["messages", "values"])
        *_, state = (value for mode, value in events if mode == "values")
    else:
        state = graph.invoke(given)
    if output:
        return state["structured_response"] == Place(city="Oslo")
    return "Oslo" in state["messages"][-1].text
