"""An MCP server on standard streams, built with the stock SDK. It knows nothing of Agent-Reach."""

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("Bookings")


@server.tool()
async def book(hotel: str, nights: int, ctx: Context) -> dict[str, str]:
    """Book a room."""
    await ctx.report_progress(1, 1, "asking the hotel")
    return {"booked": f"{nights} nights at {hotel}"}


server.run()
