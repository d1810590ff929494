"""The registry: who is alive, and what they can do. Its state is soft; agents rebuild it."""
