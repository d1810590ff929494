"""A million tasks under a thousand faults, and a check of what became of them. See README.md."""
