"""A support agent on pydantic-ai, over Anthropic's Messages API."""

from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from agent_reach import AgentRuntime, Hop, current_hop

runtime = AgentRuntime("support-agent")
agent = Agent(instructions="Help the customer. Refund only orders that were lost.")


@agent.tool_plain
async def look_up(order: str) -> dict:
    """Find an order."""
    return (await current_hop().areach("shop", "look_up", {"order": order})).data


@agent.tool_plain
async def refund(order: str, reason: str) -> dict:
    """Pay an order back."""
    return (await current_hop().areach("shop", "refund", {"order": order, "reason": reason})).data


@runtime.skill
async def support(question: str, hop: Hop) -> str:
    async with AnthropicProvider(**hop.model("anthropic")) as provider:
        model = AnthropicModel("claude-haiku-4-5", provider=provider)
        return (await agent.run(question, model=model)).output


if __name__ == "__main__":
    runtime.run()
