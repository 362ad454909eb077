"""Loads Interlock once, then forks a process for each `client.py` that connects.

Only modules are loaded beforehand. Each fork reads its own settings and imports its own graphs.
"""

import contextlib
import gc
import importlib
import marshal
import os
import resource
import select
import signal
import socket
import sys
import threading

import django
from django.conf import settings
from django.contrib.auth.hashers import PBKDF2PasswordHasher
from django.core.exceptions import ImproperlyConfigured
from django.core.management import load_command_class
from django.db import connections

from portal import cli

# Python and the libraries read the variables that start like this as they load.
READ_EARLY = ("PYTHON", "LANG", "LC_")
# Loading reads these settings too, but each fork applies its own.
APPLIED_AGAIN = {"DATABASES", "LOGGING"}


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    if not has_client(listener):
        return
    load()
    signal.signal(signal.SIGCHLD, reap)
    while has_client(listener):
        with listener.accept()[0] as client:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                listener.close()
                serve(client)
                return


def has_client(listener):
    """Wait for one, or for the end of the tests, which closes standard input."""
    return sys.stdin not in select.select([listener, sys.stdin], [], [])[0]


def reap(*_):
    """Unlike ignoring the signal, this lets `time` count what the forks have used."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def load():
    gc.disable()
    os.environ["DJANGO_SETTINGS_MODULE"] = "portal.settings"
    django.setup()
    # Nothing that a graph file is the first to import: Interlock patches `interrupt` before that.
    importlib.import_module(settings.ROOT_URLCONF)
    for command in ("web", "worker"):
        load_command_class("portal", command)
    # A million rounds take a third of a second for each login.
    PBKDF2PasswordHasher.iterations = 1
    assert threading.active_count() == 1, "A fork would lack the threads that loading started."
    gc.freeze()


def serve(client):
    streams = socket.recv_fds(client, 1, 3)[1]
    with client.makefile("rb") as request:
        arguments, environment, folder, limit = marshal.load(request)
    if pid := os.fork():
        watch(pid, client)
    os.setsid()
    client.sendall(b"%d\n" % os.getpid())
    client.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    resource.setrlimit(resource.RLIMIT_NOFILE, limit)
    run(arguments, environment)


def watch(pid, client):
    """Tell the client how its fork has ended. A fork does not outlive its client."""

    def kill_when_left():
        with contextlib.suppress(OSError):
            client.recv(1)
            os.kill(pid, signal.SIGKILL)

    try:
        threading.Thread(target=kill_when_left, daemon=True).start()
        client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def run(arguments, environment):
    # A worker restarts itself with this command line.
    sys.orig_argv = [sys.executable, "-P", "-m", "portal", *arguments]
    sys.argv = ["interlock", *arguments]
    if not switch_to(environment):
        os.execve(sys.executable, sys.orig_argv, environment)
    cli.main()


def switch_to(environment):
    """Read the settings anew. False if what is loaded would differ in that environment."""
    if read_early(environment) != read_early(os.environ):
        return False
    used = {name: value for name, value in vars(settings).items() if name.isupper()}
    earlier = vars(settings._wrapped)
    os.environ.clear()
    os.environ.update(environment, DJANGO_SETTINGS_MODULE="portal.settings")
    del sys.modules["portal.settings"]
    try:
        settings._setup()
    except ImproperlyConfigured:
        return False
    for name, value in earlier.items():  # Apps have added their defaults.
        vars(settings._wrapped).setdefault(name, value)
    vars(connections).clear()
    connections.__init__()
    return all(getattr(settings, name) == used[name] for name in used.keys() - APPLIED_AGAIN)


def read_early(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_EARLY)}


if __name__ == "__main__":
    main()
