"""Runs programs: the host's, and this one afresh."""

import os
import subprocess
from collections.abc import Container
from pathlib import Path
from typing import NoReturn

from flexdriver.errors import DriverError, UnreachableError

# kubelet's own PATH often lacks the sbin folders.
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MAX_QUOTED = 600
_PACKAGES = {
    "blkid": "util-linux",
    "cp": "coreutils",
    "dd": "coreutils",
    "dmsetup": "dmsetup (Debian) or device-mapper (Red Hat)",
    "e2fsck": "e2fsprogs",
    "iscsiadm": "open-iscsi (Debian) or iscsi-initiator-utils (Red Hat)",
    "mkfs.ext4": "e2fsprogs",
    "mkfs.xfs": "xfsprogs",
    "mount": "mount (Debian) or util-linux (Red Hat)",
    "multipath": "multipath-tools (Debian) or device-mapper-multipath (Red Hat)",
    "multipathd": "multipath-tools (Debian) or device-mapper-multipath (Red Hat)",
    "resize2fs": "e2fsprogs",
    "sync": "coreutils",
    "umount": "mount (Debian) or util-linux (Red Hat)",
    "wipefs": "util-linux",
    "xfs_growfs": "xfsprogs",
}


class MissingToolError(DriverError):
    def __init__(self, program: str) -> None:
        package = _PACKAGES.get(program, "the package that has it")
        super().__init__(f"{program} is not installed on this machine; install {package}")


class ToolError(DriverError):
    """A program ended with an exit code that its caller did not accept."""

    def __init__(self, result: subprocess.CompletedProcess[str]) -> None:
        self.code = result.returncode
        self.output = " ".join((result.stderr or result.stdout).split())[-_MAX_QUOTED:]
        super().__init__(f"{result.args[0]} failed with exit code {self.code}: {self.output}")


def search_path() -> str:
    return os.pathsep.join(filter(None, [os.environ.get("PATH"), _SYSTEM_PATH]))


def run(
    *command: str | os.PathLike[str],
    timeout: float | None = 30,
    accept: Container[int] = (0,),
    stdin: str = "",
) -> subprocess.CompletedProcess[str]:
    """Run a program with its output captured. Secrets go in stdin, never in command."""
    argv = [os.fspath(part) for part in command]
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "PATH": search_path(), "LC_ALL": "C"},
            encoding="utf-8",
            errors="replace",
        )
    except FileNotFoundError:
        raise MissingToolError(argv[0]) from None
    try:
        stdout, stderr = process.communicate(stdin, timeout)
    except subprocess.TimeoutExpired:
        # subprocess.run would wait here, for ever if the program is stuck in queued I/O.
        process.kill()
        raise UnreachableError(f"{argv[0]} did not finish within {timeout:g} s") from None
    result = subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)
    if result.returncode not in accept:
        raise ToolError(result)
    return result


def start_again() -> NoReturn:
    """Replace this process with its own command line, which in a bundle begins with the loader."""
    os.execv("/proc/self/exe", Path("/proc/self/cmdline").read_bytes().split(b"\0")[:-1])
