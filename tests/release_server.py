"""Runs programs with the code of release 0.1.0, each in a fork, so that PyTorch is imported once.

Each line of stdin is [source, arguments, directory]; the reply is a line with the exit status.
"""

import io
import json
import multiprocessing
import os
import signal
import sys
from importlib import import_module


def run_program(source, arguments, directory):
    signal.alarm(600)
    os.chdir(directory)
    os.dup2(2, 1)
    sys.stdin = io.StringIO(json.dumps(arguments))
    exec(source, {"__name__": "__main__"})


if __name__ == "__main__":
    for name in ("client_app.host", "server_app.simulation", "conf.sweep", "fedcams.simulate"):
        import_module(name)
    for line in sys.stdin:
        context = multiprocessing.get_context("fork")
        process = context.Process(target=run_program, args=json.loads(line))
        process.start()
        process.join()
        print(process.exitcode, flush=True)
