"""`/a2a` and the agent card."""
