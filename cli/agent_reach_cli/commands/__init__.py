"""One module for each command, or for a few that differ only in a word."""
