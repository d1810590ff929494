"""Bad days at full size, with real processes and default settings.

A day is a function that returns a `Tally`. Its docstring says what goes wrong.
"""
