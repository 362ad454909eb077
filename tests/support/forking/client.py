"""`client.py ADDRESS ARGUMENTS...` has a fork run `interlock ARGUMENTS...`, and ends as that does.

The fork gets this process's streams, environment, folder and limit on open files. If this process
is killed, so is the fork.
"""

import marshal
import os
import resource
import signal
import socket
import sys


def main(address, *arguments):
    pid_to = os.environ.pop("FORK_PID_TO", None)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    server = socket.socket(socket.AF_UNIX)
    server.connect(address)
    socket.send_fds(server, [b"."], [0, 1, 2])
    server.sendall(marshal.dumps((arguments, dict(os.environ), os.getcwd(), limit)))  # noqa: PTH109

    replies = server.makefile()
    pid = int(replies.readline())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(pid, number))
    if pid_to:
        with os.fdopen(int(pid_to), "w") as told:
            told.write(str(pid))

    status = int(replies.readline())
    if status < 0:
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
