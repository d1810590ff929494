"""Declared plans, with compensation: sagas.

A run is a task whose steps are ordinary sub-tasks and calls, found again among its operations. So
doing a step again only finds what was done before, and that is all there is to recovery.
"""
