"""Model calls through the gateway, beside the provider itself and LiteLLM's proxy."""
