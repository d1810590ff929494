"""Declared plans, with compensation: sagas.

A run is a task whose steps are ordinary sub-tasks, calls and waits, found again among its
operations. So doing a step again only finds what was done before, and that is all of recovery.
"""
