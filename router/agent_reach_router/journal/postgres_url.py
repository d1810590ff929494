"""A PostgreSQL URL as libpq reads it, split into one that asyncpg can use for each host.

asyncpg knows only some of libpq's parameters, and sends the others to the server as settings. It
also gives a list of hosts one timeout, which a first host that is silent uses up.
"""

import os
import re
import ssl
from typing import Any, NamedTuple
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
_SSL_MODES = "disable", "allow", "prefer", "require", "verify-ca", "verify-full"
_FILES = "sslrootcert", "sslcert", "sslkey", "sslcrl"
_ENCODE = "in a password, write / as %2F and @ as %40, or give it in PGPASSWORD"


class _Host(NamedTuple):
    address: str
    port: str
    name: str | None  # that its certificate must have, if `hostaddr` gave the address


class _NamedContext(ssl.SSLContext):
    """asyncpg would look in the certificate for whatever it dialled."""

    name: str | None = None

    def wrap_bio(self, *args: Any, **options: Any) -> ssl.SSLObject:
        if self.name:
            options["server_hostname"] = self.name
        return super().wrap_bio(*args, **options)


class PostgresUrl(NamedTuple):
    dsns: dict[str, ssl.SSLContext | None]  # one for each host. With None, TLS is as the DSN says
    connect_sec: float | None  # for each host
    settings: dict[str, str]  # for the server, such as `search_path`


def check(url: str) -> None:
    """As `parse`, for another machine: no file is looked at."""
    _read(url)


def parse(url: str) -> PostgresUrl:
    """Raises Misconfigured, in words that quote no value: any may be a part of the password."""
    given, hosts, connect_sec = _read(url)
    _settle_trust(given)
    contexts = [_tls(given, host.name) for host in hosts]
    if given.get("sslrootcert") == "system":
        del given["sslrootcert"]
    known = {key: given.pop(key) for key in [*given] if _FOR_ASYNCPG.fullmatch(key)}
    queries = (urlencode(known | {"host": each.address, "port": each.port}) for each in hosts)
    return PostgresUrl(
        {f"postgresql://?{query}": tls for query, tls in zip(queries, contexts, strict=True)},
        connect_sec,
        {key: value for key, value in given.items() if not _NEEDLESS.fullmatch(key)},
    )


def unusable(why: str) -> Misconfigured:
    return Misconfigured("journal_unavailable", f"router.journal is not a usable URL: {why}")


def _read(url: str) -> tuple[dict[str, str], list[_Host], float | None]:
    """The other parameters, the hosts, and the timeout for each."""
    given = _parameters(url)
    if given.pop("ssl", None) == "true" or given.pop("requiressl", None) == "1":
        given.setdefault("sslmode", "require")
    for key, harmless in _UNSUPPORTED.items():
        if key in given and given.pop(key) not in harmless:
            raise unusable(f"routers cannot honour its {key}")
    if given.get("sslmode", "prefer").replace("_", "-") not in _SSL_MODES:
        raise unusable(f"`sslmode` must be one of {', '.join(_SSL_MODES)}")
    hosts, connect_sec = _hosts(given), given.pop("connect_timeout", "0")
    if not connect_sec.removeprefix("-").isdecimal():
        raise unusable("connect_timeout must be a whole number of seconds")
    return given, hosts, max(int(connect_sec), 0) or None


def _parameters(url: str) -> dict[str, str]:
    """Each part of the URL under its parameter's name. The query has the last word."""
    if (match := _URL.fullmatch(url)) is None:
        raise unusable("it must start with postgresql://")
    user, password, hosts, dbname, query = match.groups("")
    if "@" in hosts + dbname:
        raise unusable(f"it has an @ in or after its host; {_ENCODE}")
    pairs = [_HOST.findall(each)[0] for each in hosts.split(",")]
    host, port = (",".join(each) for each in zip(*pairs, strict=True))
    parts = {"user": user, "password": password, "host": host, "port": port, "dbname": dbname}
    given = {key: unquote(value) for key, value in parts.items()}
    for key, _, value in (each.partition("=") for each in query.split("&")):
        given[unquote(key)] = unquote_plus(value) if key == "options" else unquote(value)
    return {key: value for key, value in given.items() if value}


def _hosts(given: dict[str, str]) -> list[_Host]:
    names, ports = given.pop("host", "").split(","), given.pop("port", "").split(",")
    addresses = given.pop("hostaddr").split(",") if "hostaddr" in given else [""] * len(names)
    if names == [""]:
        names *= len(addresses)
    if len(ports) == 1:
        ports *= len(names)
    if len(addresses) != len(names):
        raise unusable("it needs one hostaddr for each host")
    if len(ports) != len(names):
        raise unusable("it needs one port, or one for each host")
    if not all(port.isdecimal() and 0 < int(port) < 65536 for port in ports if port):
        raise unusable(f"a port is not a number from 1 to 65535; {_ENCODE}")
    return [
        _Host(_bracketed(address or name), port, name.strip("[]") if address and name else None)
        for name, address, port in zip(names, addresses, ports, strict=True)
    ]


def _bracketed(host: str) -> str:
    return f"[{host}]" if re.match(r"[0-9a-fA-F]*:", host) else host


def _settle_trust(given: dict[str, str]) -> None:
    """asyncpg has no channel binding. A check of the certificate keeps the same impostors out."""
    if given.pop("channel_binding", None) == "require":
        given["sslrootcert"] = _file(given, "sslrootcert", "root.crt") or "system"
        given["sslmode"] = "verify-ca" if given.get("sslmode") == "verify-ca" else "verify-full"
    trusts_system = given.get("sslrootcert") == "system"
    if trusts_system or given.get("sslmode", "").startswith(("require", "verify")):
        for key in _FILES:
            if given.get(key, "system") != "system" and not os.access(given[key], os.R_OK):
                raise unusable(f"the file in its {key} cannot be read")


def _file(given: dict[str, str], key: str, usual_name: str) -> str | None:
    """Where libpq looks for it."""
    usual = os.path.expanduser(f"~/.postgresql/{usual_name}")
    named = given.get(key) or os.environ.get(f"PG{key.upper()}")
    return named or (usual if os.path.exists(usual) else None)


def _tls(given: dict[str, str], name: str | None) -> ssl.SSLContext | None:
    """For the checks that asyncpg cannot make: by the system's authorities, or of another name."""
    authority = _file(given, "sslrootcert", "root.crt")
    mode = given.get("sslmode") or os.environ.get("PGSSLMODE")
    if given.get("sslrootcert") != "system" and not (name and authority and mode == "verify-full"):
        return None
    context = _NamedContext(ssl.PROTOCOL_TLS_CLIENT)
    context.name = name
    context.set_alpn_protocols(["postgresql"])
    try:
        if authority == "system":
            context.load_default_certs()
        else:
            context.load_verify_locations(authority)
        if revoked := _file(given, "sslcrl", "root.crl"):
            context.load_verify_locations(revoked)
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
        if cert_file := _file(given, "sslcert", "postgresql.crt"):
            key_file = _file(given, "sslkey", "postgresql.key")
            context.load_cert_chain(cert_file, key_file, given.get("sslpassword", ""))
    except OSError:
        raise unusable(f"one of its {', '.join(_FILES)} cannot be loaded") from None
    if given.get("ssl_min_protocol_version") == "TLSv1.3":
        context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context
