"""A PostgreSQL URL as libpq reads it, split into one that asyncpg can use for each host.

asyncpg knows only some of libpq's parameters, and sends the others to the server as settings. It
also gives a list of hosts one timeout, which a first host that is silent uses up.
"""

import os
import re
import ssl
from typing import NamedTuple
from urllib.parse import unquote, unquote_plus, urlencode

from agent_reach_router.journal.script import Misconfigured

_URL = re.compile(r"postgres(?:ql)?://(?:([^@/:]*)(?::([^@/]*))?@)?([^/?]*)/?([^?]*)\??(.*)", re.S)
_HOST = re.compile(r"(\[.*\]|[^:]*):?(.*)", re.S)
_FOR_ASYNCPG = re.compile(
    "user|password|passfile|dbname|database|service|options|krbsrvname|gsslib"
    "|ssl(mode|negotiation|cert|key|password|rootcert|crl|_m(in|ax)_protocol_version)"
)
# A router pings its server, always needs the primary, and knows its like by their name.
_NEEDLESS = re.compile(
    "keepalives(_idle|_interval|_count)?|tcp_user_timeout|target_session_attrs|load_balance_hosts"
    "|(fallback_)?application_name|client_encoding|sslcompression|sslsni|gssdelegation"
)
# Demands that asyncpg cannot meet, each with the values that demand nothing.
_UNSUPPORTED = {
    "gssencmode": ("disable", "prefer"),
    "sslcertmode": ("allow",),
    "require_auth": (),
    "requirepeer": (),
    "sslcrldir": (),
    "replication": (),
}


class PostgresUrl(NamedTuple):
    dsns: list[str]  # one for each host
    connect_sec: float | None  # for each host
    tls: ssl.SSLContext | None  # None: as each DSN says
    settings: dict[str, str]  # for the server, such as `search_path`


def parse(url: str) -> PostgresUrl:
    """Raises Misconfigured, in words that quote no value: any may be a part of the password."""
    given = _parameters(url)
    if given.pop("ssl", None) == "true" or given.pop("requiressl", None) == "1":
        given.setdefault("sslmode", "require")
    for key, harmless in _UNSUPPORTED.items():
        if key in given and given.pop(key) not in harmless:
            raise unusable(f"routers cannot honour its {key}")
    hosts, tls = _hosts(given), _tls(given)
    connect_sec = given.pop("connect_timeout", "0")
    if not connect_sec.removeprefix("-").isdecimal():
        raise unusable("connect_timeout must be a whole number of seconds")
    known = {key: given.pop(key) for key in [*given] if _FOR_ASYNCPG.fullmatch(key)}
    return PostgresUrl(
        [f"postgresql://?{urlencode(known | host)}" for host in hosts],
        max(int(connect_sec), 0) or None,
        tls,
        {key: value for key, value in given.items() if not _NEEDLESS.fullmatch(key)},
    )


def unusable(why: str) -> Misconfigured:
    return Misconfigured("journal_unavailable", f"router.journal is not a usable URL: {why}")


def _parameters(url: str) -> dict[str, str]:
    """Each part of the URL under its parameter's name. The query has the last word."""
    if (match := _URL.fullmatch(url)) is None:
        raise unusable("it must start with postgresql://")
    user, password, hosts, dbname, query = match.groups("")
    pairs = [_HOST.findall(each)[0] for each in hosts.split(",")]
    host, port = (",".join(each) for each in zip(*pairs, strict=True))
    parts = {"user": user, "password": password, "host": host, "port": port, "dbname": dbname}
    given = {key: unquote(value) for key, value in parts.items()}
    for key, _, value in (each.partition("=") for each in query.split("&")):
        given[unquote(key)] = unquote_plus(value) if key == "options" else unquote(value)
    return {key: value for key, value in given.items() if value}


def _hosts(given: dict[str, str]) -> list[dict[str, str]]:
    named = given.pop("host", "")
    hosts, ports = given.pop("hostaddr", named).split(","), given.pop("port", "").split(",")
    if len(ports) == 1:
        ports *= len(hosts)
    if len(ports) != len(hosts):
        raise unusable("it needs one port, or one for each host")
    if not all(port.isdecimal() and 0 < int(port) < 65536 for port in ports if port):
        raise unusable("a port is not a number from 1 to 65535")
    hosts = [f"[{each}]" if re.match(r"[0-9a-fA-F]*:", each) else each for each in hosts]
    return [{"host": host, "port": port} for host, port in zip(hosts, ports, strict=True)]


def _tls(given: dict[str, str]) -> ssl.SSLContext | None:
    """asyncpg has no channel binding. A check of the certificate keeps the same impostors out."""
    if given.pop("channel_binding", None) == "require":
        given.setdefault("sslrootcert", os.environ.get("PGSSLROOTCERT") or "system")
        given["sslmode"] = "verify-ca" if given.get("sslmode") == "verify-ca" else "verify-full"
    trusts_system = given.get("sslrootcert") == "system" and given.pop("sslrootcert")
    if trusts_system or given.get("sslmode", "").startswith(("require", "verify")):
        for key in ("sslrootcert", "sslcert", "sslkey", "sslcrl"):
            if key in given and not os.access(given[key], os.R_OK):
                raise unusable(f"the file in its {key} cannot be read")
    if not trusts_system:
        return None
    context = ssl.create_default_context()
    context.set_alpn_protocols(["postgresql"])
    try:
        if cert_file := given.get("sslcert"):
            context.load_cert_chain(cert_file, given.get("sslkey"), given.get("sslpassword", ""))
    except ssl.SSLError:
        raise unusable("its sslcert and sslkey cannot be loaded") from None
    return context
