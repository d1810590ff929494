"""Requests to language models: relayed, metered, budgeted, and replayed on a retry.

`relay.py` is the way in. `apis.py` and `streams.py` know the two protocols, and `ledger.py` has the
two commits that stand before and after a request.
"""
