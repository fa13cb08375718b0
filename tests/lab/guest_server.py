"""Runs in every guest, and calls Python functions there for the host. Standard library only."""

import importlib
import os
import pickle
import signal
import socketserver
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

PORT = 7000
ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root", "LANG": "C.UTF-8"}

_jobs = {}


def run(argv, stdin, env):
    result = subprocess.run(argv, input=stdin, capture_output=True, env=ENVIRONMENT | env)
    return result.returncode, result.stdout, result.stderr


def start(argv, env, log):
    with open(log, "ab") as output:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=ENVIRONMENT | env,
            start_new_session=True,
        )
    _jobs[process.pid] = process
    return process.pid


def poll(pid):
    return _jobs[pid].poll()


def kill(pid, number=signal.SIGKILL):
    if poll(pid) is None:
        os.killpg(pid, number)


def processes_with(arguments, proc="/proc"):
    wanted, found = "\0".join(["", *arguments]).encode(), []
    for process in Path(proc).glob("[0-9]*"):
        with suppress(OSError):
            if wanted in (process / "cmdline").read_bytes():
                found.append(process.name)
    return found


def footprint(arguments, proc="/proc"):
    """Which process has these arguments, and its resident MiB, threads and open files. None if none runs."""
    with suppress(OSError, ValueError, IndexError):
        (pid,) = processes_with(arguments, proc)
        process = Path(proc, pid)
        began = (process / "stat").read_text().rpartition(")")[2].split()[19]
        memory = int((process / "status").read_text().partition("VmRSS:")[2].split()[0]) // 1024
        return (pid, began), (memory, *(len(os.listdir(process / each)) for each in ("task", "fd")))
    return None


def read(path):
    return Path(path).read_bytes()


def glob(pattern):
    return sorted(str(path) for path in Path("/").glob(pattern.lstrip("/")))


def write(path, data, mode):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)
    if mode is not None:
        Path(path).chmod(mode)


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        module, name, args, kwargs = pickle.load(self.rfile)
        try:
            reply = None, getattr(importlib.import_module(module), name)(*args, **kwargs)
        except Exception as error:
            reply = error, None
        self.wfile.write(pickle.dumps(reply))


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


if __name__ == "__main__":
    _Server((sys.argv[1], PORT), _Handler).serve_forever()
