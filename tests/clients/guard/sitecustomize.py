"""Python loads this into every client's process. It stops any connection that leaves loopback."""

import socket
import sys

LOOPBACK = (None, "127.0.0.1", b"127.0.0.1", "::1", "localhost")


def refuse_outside(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and arguments[0].family in (socket.AF_INET, socket.AF_INET6):
        host = arguments[1][0]
    else:
        return
    if host not in LOOPBACK:
        # Printed too, because a library may swallow the error.
        print(f"OUTSIDE CONNECTION to {host}", file=sys.stderr)
        raise ConnectionRefusedError(f"{host} is not loopback")


sys.addaudithook(refuse_outside)
