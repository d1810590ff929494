"""A support agent on LangGraph, over streamed chat completions. It needs no checkpointer."""

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from agent_reach import AgentRuntime, current_hop

runtime = AgentRuntime("support-agent")
INSTRUCTIONS = "system", "Help the customer. Refund only orders that were lost."


async def look_up(order: str) -> dict:
    """Find an order."""
    return (await current_hop().areach("shop", "look_up", {"order": order})).data


async def refund(order: str, reason: str) -> dict:
    """Pay an order back."""
    return (await current_hop().areach("shop", "refund", {"order": order, "reason": reason})).data


async def think(state: MessagesState) -> dict:
    llm = ChatOpenAI(model="gpt-4o-mini", streaming=True, **current_hop().model("openai"))
    reply = await llm.bind_tools([look_up, refund]).ainvoke([INSTRUCTIONS, *state["messages"]])
    return {"messages": [reply]}


graph = (
    StateGraph(MessagesState)
    .add_node(think)
    .add_node(ToolNode([look_up, refund]))
    .add_edge(START, "think")
    .add_conditional_edges("think", tools_condition)
    .add_edge("tools", "think")
    .compile()
)


@runtime.skill
async def support(question: str) -> str:
    state = await graph.ainvoke({"messages": [("user", question)]})
    return state["messages"][-1].text


if __name__ == "__main__":
    runtime.run()
