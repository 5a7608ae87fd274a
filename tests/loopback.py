"""Run a command in a network namespace that has loopback alone: python tests/loopback.py COMMAND.

Where no namespace can be made, the command runs as it is, and the tests that need one skip.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

INSIDE = "--inside"
SET_FLAGS, UP = 0x8914, 0x1


def is_isolated():
    """Say whether no interface but loopback has an address or a route."""
    if not (routes := Path("/proc/net/route")).exists():
        return False
    others = Path("/proc/net/if_inet6")
    names = (
        [line.split()[-1] for line in others.read_text().splitlines()] if others.exists() else []
    )
    return len(routes.read_text().splitlines()) <= 1 and set(names) <= {"lo"}


def main(command):
    if command[0] == INSIDE:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
        os.execvp(command[1], command[1:])
    unshare = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
    if sys.platform == "linux" and not subprocess.run(["env", *unshare, "true"]).returncode:
        command = [*unshare, sys.executable, __file__, INSIDE, *command]
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
