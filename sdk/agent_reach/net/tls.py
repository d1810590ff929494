"""TLS contexts from files, with errors that name the file."""

import ssl
from functools import cache

from agent_reach.protocol.errors import AgentReachError


@cache
def trusting(ca_file: str) -> ssl.SSLContext:
    """For a client: this authority, beside the system's."""
    context = ssl.create_default_context()
    try:
        context.load_verify_locations(ca_file)
    except OSError as error:
        raise _unusable(ca_file, error) from None
    return context


def serving(cert_file: str, key_file: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert_file, key_file, password="")  # or OpenSSL would prompt for one
    except OSError as error:
        raise _unusable(f"{cert_file} with the key {key_file or 'in it'}", error) from None
    return context


def _unusable(what: str, error: OSError) -> AgentReachError:
    return AgentReachError("bad_certificate", f"cannot load {what}: {error.strerror}")
