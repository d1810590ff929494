"""`/mcp`: skills, flows and actions as tools."""
