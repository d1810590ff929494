"""The SDK for those who submit tasks."""
