"""What server.yaml says of agents that speak A2A or MCP."""

from agent_reach.protocol.names import Name
from agent_reach.server.sections import Section


class ExternalAgent(Section, frozen=True):
    agent_id: Name
