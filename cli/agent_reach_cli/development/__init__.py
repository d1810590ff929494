"""`agent-reach dev`: a `supervisor`, and for each version of the code a `child` that serves it.

Reloading modules in place would keep old objects alive, so each version is a new process. The old
one stays registered, and declines hops, until its successor is up. A router then queues the tasks
that come meanwhile, however long an import takes or a syntax error lasts.
"""
