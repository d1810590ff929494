"""What both services share: settings, identities, replies, logs and metrics."""
