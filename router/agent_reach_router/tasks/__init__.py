"""Tasks, from submission to a final state.

`lifecycle`, `entry`, `context`, `routing`, `hops` and `requests` are rules, with no I/O. `store`
commits what they decide, `run` drives one task, `engine` is the way in, and `upkeep` does the rest.
"""
