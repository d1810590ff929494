"""Bulk actions. `routes` counts and starts a job, `jobs` runs it, and `actions` does each item."""
