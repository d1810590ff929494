"""The SDK for those who offer skills."""
