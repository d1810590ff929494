"""Tasks, from submission to a final state.

`lifecycle`, `stored_task`, `context`, `routing`, `hops`, `requests` and `decisions` are rules, with
no I/O. `store` commits what they decide, `hop_run` drives one task, and `engine` is the way in.
"""
