"""The gateway: agents act on outside systems under control, on the record, and never twice.

A call takes five steps, each in its own module: `access`, `rules`, `execution`, `retry_policy` and
`audit`. `gateway` leads it through them. `repeats` says when two calls are one, and `claims`
applies that in the journal. `holds` and `decisions` are what people see and do; `store` commits.
"""
