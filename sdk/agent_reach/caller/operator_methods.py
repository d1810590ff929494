"""The client's methods that act on many records at once."""

from agent_reach.net.remote import Remote


class OperatorMethods:
    _router: Remote
    _retry_sec: float
