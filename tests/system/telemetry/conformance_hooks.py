"""Loaded by Schemathesis, in its own environment."""

import contextlib

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    """A valid `wait` may be a day. Invalid ones stay, to be refused."""
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        if 0 < float(case.query["wait"]) <= 86400:
            case.query["wait"] = 0
