"""A stand-in for `python` that saves the seconds which importing torch takes.

A server imports torch once, but not the package, and forks a worker for each call. The caller's
process passes on its arguments, streams, variables and signals, and exits as the worker does.
Variables that only a starting interpreter reads, such as LD_PRELOAD, have no effect.
"""

import contextlib
import json
import os
import signal
import socket
import sys


def call(address, arguments):
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    request = json.dumps([arguments, dict(os.environ), os.getcwd()])
    socket.send_fds(server, [request.encode()], [0, 1, 2])
    signal.signal(signal.SIGTERM, lambda number, _: server.send(bytes([number])))
    status = int(server.recv(16))
    if status < 0:
        if status == -signal.SIGTERM:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def serve(listener):
    """Runs until stdin closes."""
    import gc
    import select

    import simulated_cuda

    if simulated_cuda.include_dirs():
        simulated_cuda.load()
    import torch.distributed.run  # noqa: F401

    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as caller:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                supervise(caller)
    os._exit(0)


def supervise(caller):
    import threading

    request, streams, *_ = socket.recv_fds(caller, 2**20, 3)
    if (worker := os.fork()) == 0:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        work(*json.loads(request))

    def pass_on_signals():
        with contextlib.suppress(ProcessLookupError):
            while number := caller.recv(1):
                os.kill(worker, number[0])
            os.kill(worker, signal.SIGKILL)

    threading.Thread(target=pass_on_signals).start()
    try:
        caller.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
    finally:
        os._exit(0)


def work(arguments, variables, folder):
    import runpy
    import traceback

    sys.stdout, sys.stderr = (os.fdopen(n, "w", errors="backslashreplace") for n in (1, 2))
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    sys.path[:1] = [folder, *filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))]
    option, *sys.argv = arguments[arguments[0] == "-u" :]
    status = 0
    try:
        if option == "-c":
            exec(sys.argv[0], {"__name__": "__main__"})
        elif option == "-m":
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv.insert(0, option)
            runpy.run_path(option, run_name="__main__")
    except SystemExit as end:
        status = end.code or 0
    except BaseException:
        status = traceback.format_exc()
    if not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def start(folder):
    """Start the server. Returns it, and the program to run in place of `python`."""
    import shlex
    import subprocess

    address, program = os.path.join(folder, "socket"), os.path.join(folder, "python")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        command = [sys.executable, __file__, "serve", str(listener.fileno())]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
    with open(program, "w") as script:
        script.write(
            f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", __file__, address])} "$@"\n'
        )
    os.chmod(program, 0o755)
    return server, program


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(socket.socket(fileno=int(sys.argv[2])))
    else:
        call(sys.argv[1], sys.argv[2:])
