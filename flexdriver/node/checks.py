"""What is wrong with this machine. doctor asks here, and the agent publishes the answer."""

import os
import re
import shutil
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from flexdriver import tools
from flexdriver.config import Config
from flexdriver.errors import DriverError
from flexdriver.files import socket_address
from flexdriver.findings import Finding, Level
from flexdriver.node import identity
from flexdriver.node.iscsi import INITIATOR_FILE
from flexdriver.node.state_checks import state_findings
from flexdriver.plugin_dir import DEFAULT_PLUGIN_DIR, SOCKET_NAME, driver_folder

SAN_TYPES = ("ibm-connect", "ibm-svc", "targetd", "gluster-block")
MASTER_SUBJECTS = ("kube-controller-manager", "controller")

_TOOLS = ("mount", "umount", "blkid", "wipefs", "mkfs.ext4", "e2fsck", "resize2fs")
_XFS_TOOLS = ("mkfs.xfs", "xfs_growfs")
_ANY_DISK = {
    "devnode": ("sdb", "sdm", "sdz"),
    "wwid": ("3600507680c8081d1e000000000000a3f", "20017380006c00036"),
}
"""A pattern that matches all of these leaves no array's disks."""
_CLASSES = {"alpha": "A-Za-z", "lower": "a-z", "digit": "0-9", "alnum": "A-Za-z0-9", "xdigit": "0-9A-Fa-f"}
_DAEMONS = ("kubelet", "kube-controller-manager")


class _Daemon(NamedTuple):
    name: str
    root: Path
    """Its own view of the file system, which in a pod is not the host's."""
    arguments: list[str]

    def flag(self, name: str) -> str:
        for argument, following in zip(self.arguments, [*self.arguments[1:], ""], strict=True):
            if argument.partition("=")[0] == f"--{name}":
                return argument.partition("=")[2] or following
        return ""

    def sees(self, path: str) -> Path:
        return self.root / path.lstrip("/")


def machine_findings(config: Config) -> list[Finding]:
    backends = config.all_backends()
    findings = [*_missing(_TOOLS, "error"), *_missing(_XFS_TOOLS, "warning")]
    findings += state_findings(config.state_dir)
    if any(backend.type in SAN_TYPES for backend in backends):
        findings += _san_findings()
    for daemon in _daemons() if config.cluster else ():
        with suppress(OSError):  # It has just ended.
            for backend in backends:
                findings += _plugin_findings(daemon, backend.driver)
    return findings


def _missing(programs: tuple[str, ...], level: Level) -> Iterator[Finding]:
    for program in programs:
        if not shutil.which(program, path=tools.search_path()):
            message, _, remedy = str(tools.MissingToolError(program)).partition("; ")
            yield Finding(level, "host tools", message, remedy)


def _san_findings() -> Iterator[Finding]:
    if not (identity.iqns() or identity.wwpns()):
        remedy = (
            f"install open-iscsi, and check that {INITIATOR_FILE} has a line InitiatorName=IQN, "
            "unless this machine is to run no pods with SAN volumes"
        )
        yield Finding(
            "warning", "initiators", "there is no iSCSI initiator name and no Fibre Channel port", remedy
        )
        return
    yield from initiator_findings(identity.iqns())
    if not identity.wwpns():
        yield from _missing(("iscsiadm",), "error")
        if "@ISCSIADM_ABSTRACT_NAMESPACE" not in Path("/proc/net/unix").read_text(errors="replace"):
            yield Finding("error", "iSCSI", "iscsid is not running", "systemctl enable --now iscsid")
    from flexdriver.node import multipath

    try:
        multipath.require_daemon()
        settings = tools.run("multipathd", "show", "config", "local", timeout=10).stdout
    except DriverError as error:
        yield Finding("error", "multipath", str(error), "systemctl enable --now multipathd")
    else:
        yield from multipath_findings(settings)


def initiator_findings(names: tuple[str, ...]) -> Iterator[Finding]:
    for name in names:
        if re.search(r"""[\s"'#]""", name):
            message = f"iscsid takes all of {name!r} for this machine's name, quotes and comments included"
            remedy = f"leave only the name after InitiatorName= in {INITIATOR_FILE}, and restart iscsid"
            yield Finding("warning", "initiators", message, remedy)


def multipath_findings(settings: str) -> Iterator[Finding]:
    """Judge the output of `multipathd show config`."""
    sections = dict(re.findall(r"^(\w+) \{\n(.*?)^\}", settings, re.MULTILINE | re.DOTALL))
    if re.search(r"^\t(devnode|wwid|device)", sections.get("blacklist_exceptions", ""), re.MULTILINE):
        return
    for key, pattern in re.findall(
        r'^\t(devnode|wwid) "?(.*?)"?$', sections.get("blacklist", ""), re.MULTILINE
    ):
        if all(_blacklists(pattern, name) for name in _ANY_DISK[key]):
            remedy = "add the array to blacklist_exceptions in /etc/multipath.conf"
            yield Finding("error", "multipath", f"its blacklist hides every SCSI disk by {key}", remedy)
            return


def _blacklists(pattern: str, name: str) -> bool:
    """multipath takes POSIX's regular expressions, a lone * for anything, and a leading ! for "not"."""
    expression = ".*" if pattern == "*" else pattern.removeprefix("!")
    for posix, python in _CLASSES.items():
        expression = expression.replace(f"[:{posix}:]", python)
    try:
        return bool(re.search(expression, name)) != pattern.startswith("!")
    except re.error:
        return False


def _daemons() -> Iterator[_Daemon]:
    for entry in os.scandir("/proc"):
        if not entry.name.isdigit():
            continue
        with suppress(OSError):
            words = os.fsdecode(Path(entry.path, "cmdline").read_bytes()).split("\0")
            # A loader or a wrapper such as go-runner may come first.
            programs = [words[0], *(word for word in words[1:2] if word.startswith("/"))]
            for name in {os.path.basename(program) for program in programs} & set(_DAEMONS):
                yield _Daemon(name, Path(entry.path, "root"), words[1:])


def _plugin_findings(daemon: _Daemon, driver: str) -> Iterator[Finding]:
    directory = _plugin_dir(daemon)
    folder = driver_folder(daemon.sees(directory), driver)
    is_kubelet = daemon.name == "kubelet"
    daemon.root.stat()
    if not (folder / driver.partition("/")[2]).is_file():
        setting = (
            "--volume-plugin-dir" if is_kubelet else "--flex-volume-plugin-dir, and mount it into that pod"
        )
        yield Finding(
            "error",
            daemon.name,
            f"its plugin directory is {directory}, and it does not see the driver {driver} there",
            f"install into that directory, or name the installer's directory in {setting}",
        )
    elif not is_kubelet and not _is_listening(folder):
        remedy = (
            "start the flexdriver-controller pod or systemd unit on this master, with that plugin directory"
        )
        yield Finding("error", "controller", f"is not listening for {driver} in {directory}", remedy)


def _plugin_dir(daemon: _Daemon) -> str:
    if daemon.name != "kubelet":
        return daemon.flag("flex-volume-plugin-dir") or str(DEFAULT_PLUGIN_DIR)
    directory = daemon.flag("volume-plugin-dir")
    if not directory and daemon.flag("config"):
        with suppress(yaml.YAMLError, AttributeError):
            directory = yaml.safe_load(daemon.sees(daemon.flag("config")).read_bytes()).get("volumePluginDir")
    return directory or str(DEFAULT_PLUGIN_DIR)


def _is_listening(folder: Path) -> bool:
    with socket_address(folder / SOCKET_NAME) as address, socket.socket(socket.AF_UNIX) as client:
        client.settimeout(2)
        return client.connect_ex(address) == 0
