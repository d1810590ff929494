"""The ways to run a hop on an agent."""
