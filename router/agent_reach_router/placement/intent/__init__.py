"""Which skill a free-text intent asks for. `intents.py` has the rules; the rest give scores."""
