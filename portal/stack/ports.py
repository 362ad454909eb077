"""TCP ports on loopback."""

import random
import socket

HOST = "127.0.0.1"

# Below the range that the kernel gives to outgoing connections, one of which could otherwise
# take a server's port while the server restarts.
PRIVATE_PORTS = range(15000, 32000)


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        # The servers set this too, so connections lingering in TIME_WAIT do not count.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True


def free_port() -> int:
    """A port that is free now. Nothing reserves it."""
    while True:
        # Not `random.choice`: processes that use the same seed would pick the same ports.
        port = random.SystemRandom().choice(PRIVATE_PORTS)
        if is_free(port):
            return port
