"""Runs in a storage guest: drives the kernel's LIO target through configfs."""

import itertools
import os
import subprocess
import threading
from pathlib import Path

CONFIGFS = Path("/sys/kernel/config/target")
_FILES = CONFIGFS / "core/fileio_0"
_DEVICES = CONFIGFS / "core/iblock_0"
_lun_numbers = itertools.count()
_lock = threading.Lock()


def start():
    _run("modprobe", "-a", "configfs", "iscsi_target_mod", "target_core_file", "target_core_iblock")
    if not CONFIGFS.exists():
        _run("mount", "-t", "configfs", "config", str(CONFIGFS.parent))
    for folder in (CONFIGFS / "iscsi", _FILES, _DEVICES):
        folder.mkdir(exist_ok=True)


def create(name, path, size, serial, company, slow):
    if slow:
        _run("modprobe", "dm_delay")
        loop = _run("losetup", "--find", "--show", path)
        _run("dmsetup", "create", f"slow-{name}", "--table", f"0 {size // 512} delay {loop} 0 0")
        store, control = _DEVICES / name, f"udev_path=/dev/mapper/slow-{name}"
    else:
        store, control = _FILES / name, f"fd_dev_name={path},fd_dev_size={size}"
    store.mkdir()
    (store / "control").write_text(control)
    (store / "enable").write_text("1")
    (store / "wwn/company_id").write_text(f"0x{company}")
    (store / "wwn/vpd_unit_serial").write_text(serial)


def spoil(name, write_seconds, reads_fail):
    _, length, *_, device, _, _ = _run("dmsetup", "table", f"slow-{name}").split()
    if not os.path.exists("/dev/mapper/broken"):
        _run("dmsetup", "create", "broken", "--table", f"0 {2**32} error")
    reads = "/dev/mapper/broken" if reads_fail else device
    table = f"0 {length} delay {reads} 0 0 {device} 0 {int(write_seconds * 1000)}"
    _run("dmsetup", "reload", f"slow-{name}", "--table", table)
    _run("dmsetup", "resume", f"slow-{name}")


def writes_in_flight(name):
    return int(_run("dmsetup", "status", f"slow-{name}").split()[4])


def grow(name, path, size):
    os.truncate(path, size)
    (_store(name) / "control").write_text(f"fd_dev_size={size}")


def delete(name):
    store = _store(name)
    store.rmdir()
    if store.parent == _DEVICES:
        _run("dmsetup", "remove", "--retry", f"slow-{name}")


def add_target(target, portals):
    group = _group(target)
    group.mkdir(parents=True)
    for portal in portals:
        (group / "np" / portal).mkdir()
    (group / "attrib/authentication").write_text("0")
    (group / "enable").write_text("1")


def add_portal(target, portal):
    (_group(target) / "np" / portal).mkdir(exist_ok=True)


def remove_portal(target, portal):
    (_group(target) / "np" / portal).rmdir()


def open_to_all(target, name, chap):
    group = _group(target)
    (group / "lun/lun_0").mkdir()
    (group / "lun/lun_0/store").symlink_to(_store(name))
    (group / "attrib/demo_mode_write_protect").write_text("0")
    (group / "attrib/generate_node_acls").write_text("1")
    if chap:
        _require_chap(group, chap)


def remove_open_target(target):
    group = _group(target)
    (group / "enable").write_text("0")
    _remove_lun(group / "lun/lun_0")
    for portal in list((group / "np").iterdir()):
        portal.rmdir()
    group.rmdir()
    group.parent.rmdir()


def add_host(targets, initiator, chap=None):
    for target in targets:
        acl = _group(target) / "acls" / initiator
        acl.mkdir(exist_ok=True)
        if chap:
            _require_chap(acl, chap)


def remove_host(targets, initiator):
    for target in targets:
        (_group(target) / "acls" / initiator).rmdir()


def map_volume(targets, name, initiator, lun, read_only):
    add_host(targets, initiator)
    for target in targets:
        # Each mapping has a LUN of the target to itself, because only deleting that one drains.
        with _lock:
            backing = _group(target) / f"lun/lun_{next(_lun_numbers)}"
        mapped = _group(target) / f"acls/{initiator}/lun_{lun}"
        mapped.mkdir()
        backing.mkdir()
        (backing / "store").symlink_to(_store(name))
        (mapped / "store").symlink_to(backing)
        (mapped / "write_protect").write_text(str(int(read_only)))


def unmap(targets, initiator, lun):
    mapped = [_group(target) / f"acls/{initiator}/lun_{lun}" for target in targets]
    backing = [(path / "store").resolve() for path in mapped]
    for path in mapped + backing:
        _remove_lun(path)


def is_logged_in(targets, initiator):
    reports = (_group(target) / "acls" / initiator / "info" for target in targets)
    return any(report.exists() and "LOGGED_IN" in report.read_text() for report in reports)


def _require_chap(owner, chap):
    (owner / "auth/userid").write_text(chap[0])
    (owner / "auth/password").write_text(chap[1])
    (owner / "attrib/authentication").write_text("1")


def _remove_lun(lun):
    (lun / "store").unlink()
    lun.rmdir()


def _group(target):
    return CONFIGFS / "iscsi" / target / "tpgt_1"


def _store(name):
    return _DEVICES / name if (_DEVICES / name).exists() else _FILES / name


def _run(*argv):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
