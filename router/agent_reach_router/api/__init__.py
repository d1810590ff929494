"""The router's HTTP API. Each handler parses, calls the engine and answers."""
