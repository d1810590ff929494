"""Hosting for both services: settings, identities, replies, logs and the launcher."""
