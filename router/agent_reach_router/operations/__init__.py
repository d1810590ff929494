"""What a task has done and what it waits for, as rows of one table.

`operation` is the row, and `table` its SQL: completing an operation and waking its task are one
transaction there. `holds` is the view of what waits for a person. `side_effects` is an index over
the calls of a tree, for finding those that a retry may repeat.
"""
