"""Loopback ports for programs that must be told theirs before they start.

That a port is unused is not enough. It stays so until its program is up, and again during each
restart, and meanwhile another test process could find it unused too. So each process claims
blocks of ports for its lifetime, by binding a UDP socket to a block's first number. The kernel
lets only one process do that, and undoes it however that process ends.
"""

import random
import socket
import threading

# Below the range from which the kernel gives ports to outgoing connections.
_BLOCKS = range(15_000, 30_000, 100)

_claims = []
_unissued = []
_lock = threading.Lock()


def free_port():
    """One that nothing listens on, and that no process gets again while this one lives."""
    with _lock:
        while True:
            if not _unissued:
                _unissued.extend(_claim_a_block())
            port = _unissued.pop()
            try:
                socket.create_server(("127.0.0.1", port)).close()
                return port
            except OSError:
                continue


def _claim_a_block():
    claim = socket.socket(type=socket.SOCK_DGRAM)
    for first in random.SystemRandom().sample(_BLOCKS, len(_BLOCKS)):
        try:
            claim.bind(("127.0.0.1", first))
        except OSError:
            continue
        _claims.append(claim)
        return range(first, first + _BLOCKS.step)
    claim.close()
    raise OSError(f"every port from {_BLOCKS.start} to {_BLOCKS.stop} is claimed")
