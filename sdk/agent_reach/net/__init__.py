"""Networking and scheduling that the SDK and the services share."""
