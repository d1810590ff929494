"""The journal: SQL written once, and one small driver per database."""
