"""The gateway: agents act on outside systems under control, on the record, and never twice.

A call takes five steps, each in its own module: `access`, `rules`, `execution`, `compensation` and
`audit`. `gateway` leads it through them, `repeats` says when two calls are one, `decisions` holds
what people may do to a call, and `store` commits.
"""
