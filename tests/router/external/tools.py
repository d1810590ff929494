"""An MCP server. Run as a program, it speaks on its standard streams."""

import asyncio
import os
import sys

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import InputRequiredResult, ToolAnnotations


def tool_server():
    server = MCPServer("Toolbox", log_level="CRITICAL")
    server.seen = seen = []

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    async def add(a: int, b: int, ctx: Context) -> dict[str, int]:
        """Add two numbers."""
        await ctx.report_progress(1, 2, "adding")
        return {"sum": a + b}

    @server.tool(structured_output=False)
    def repeat(text: str, times: int = 1):
        return [text * times, Image(data=b"PNG", format="png")]

    @server.tool()
    def refuse() -> str:
        raise ToolError("not today")

    @server.tool()
    def ask() -> str | InputRequiredResult:
        form = {"message": "Which one?", "requestedSchema": {"type": "object", "properties": {}}}
        request = {"method": "elicitation/create", "params": form}
        return InputRequiredResult(input_requests={"choice": request})

    @server.tool()
    async def wait() -> str:
        seen.append("started")
        try:
            await asyncio.Event().wait()
        finally:
            seen.append("stopped")

    return server


if __name__ == "__main__":
    program = tool_server()

    @program.tool()
    def about() -> dict[str, object]:
        return {"pid": os.getpid(), "env": dict(os.environ), "cwd": os.getcwd()}

    @program.tool()
    def crash() -> str:
        os._exit(1)

    print("starting with", os.environ.get("API_KEY"), file=sys.stderr, flush=True)
    program.run()
