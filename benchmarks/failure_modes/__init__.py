"""Failure modes at full size, with real processes and default settings.

A scenario is a function that returns a `Tally`. Its docstring says what goes wrong.
"""
