"""Agents that speak A2A or MCP: probing them, and telling the registry what was found."""
