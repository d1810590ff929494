"""Making actions of an OpenAPI description. Nothing is fetched, and its `servers` are not read."""
