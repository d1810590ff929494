"""What tasks and calls share: work that is in the journal first, and that any router can carry on.

`store` commits by compare-and-swap, and `watchers` are those who wait for a commit. `supervisor`
keeps a run for each record that this router owns. `maintenance` has the lease and the loops that
take over, wake and remove records.
"""
