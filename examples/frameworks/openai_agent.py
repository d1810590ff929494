"""A support agent on the OpenAI Agents SDK, over the Responses API."""

from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from agent_reach import AgentRuntime, Hop, current_hop

runtime = AgentRuntime("support-agent")
set_tracing_disabled(True)  # it would need OpenAI's key, which only the router has


@function_tool
async def look_up(order: str) -> dict:
    """Find an order."""
    return (await current_hop().areach("shop", "look_up", {"order": order})).data


@function_tool
async def refund(order: str, reason: str) -> dict:
    """Pay an order back."""
    return (await current_hop().areach("shop", "refund", {"order": order, "reason": reason})).data


@runtime.skill
async def support(question: str, hop: Hop) -> str:
    async with AsyncOpenAI(**hop.model("openai")) as llm:
        agent = Agent(
            name="Support",
            instructions="Help the customer. Refund only orders that were lost.",
            model=OpenAIResponsesModel("gpt-4o-mini", llm),
            tools=[look_up, refund],
        )
        return (await Runner.run(agent, question)).final_output


if __name__ == "__main__":
    runtime.run()
