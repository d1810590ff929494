"""Wire types that no agent or caller needs. The others are in `agent_reach.protocol`."""
