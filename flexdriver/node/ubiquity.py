"""What IBM's Ubiquity driver left on this machine.

It mounted a volume at /ubiquity/WWN and replaced the pod's folder with a link to that. Its attach
gave Kubernetes no device, so kubelet has no locator to pass for the volumes that it attached.
"""

import logging
import re
from contextlib import suppress
from pathlib import Path

from flexdriver.config import Config, load_config
from flexdriver.errors import DriverError
from flexdriver.files import write_atomically
from flexdriver.locator import Locator
from flexdriver.names import UBIQUITY_DRIVER
from flexdriver.node import mountinfo, staging
from flexdriver.node.state import StateFile
from flexdriver.node.transport import Transport, transport_for
from flexdriver.protocol import Options, describe

ROOT = Path("/ubiquity")

log = logging.getLogger(__name__)


def listed_locator(file: StateFile, options: Options) -> Locator | None:
    """Return the locator of one of Ubiquity's PVs from the latest list of what this node holds."""
    if "Wwn" not in options.given or file.read():
        return None
    with suppress(FileNotFoundError):
        for locator in map(Locator.parse, _list_file(file.state_dir).read_text().split()):
            if locator.id == _id(options.given["Wwn"]):
                return locator
    return None


def skipped_staging(file: StateFile, target: Path, options: Options) -> Path | None:
    """Return kubelet's staging folder for one of Ubiquity's PVs, if nothing is staged yet.

    kubelet took Ubiquity's "Not supported" for a mountdevice that worked, and sends no other until the
    volume has left the node. It does send unmountdevice, if that folder is mounted.
    """
    if "Wwn" not in options.given or not target.match(
        f"pods/*/volumes/{UBIQUITY_DRIVER.replace('/', '~')}/*"
    ):
        return None
    state = file.read()
    if state and state.staging and mountinfo.mount_at(Path(state.staging)):
        return None
    return target.parents[4] / "plugins/kubernetes.io/flexvolume" / UBIQUITY_DRIVER / "mounts" / options.pv


def unmount(config: Config, target: Path) -> None:
    """If target is one of Ubiquity's links, undo all that it did. No unmountdevice will follow."""
    folder = _folder_behind(target)
    if not folder:
        return
    with StateFile.of(config.state_dir, _backend(config) or "ubiquity", target.name).lock():
        if not _has_other_links(target, folder):
            staging.flush_and_unmount(mountinfo.canonical(folder))
            transport = _transport(config.state_dir, folder)
            if not mountinfo.mounts_of(transport.device_numbers()):
                with staging.despite_unwritable_state(target.name):
                    transport.release()
        drop_link(target)


def drop_link(target: Path) -> None:
    """If target is one of Ubiquity's links, make way for a mount of ours, as after a reboot."""
    folder = _folder_behind(target)
    if not folder:
        return
    if _has_other_links(target, folder):
        target.unlink()
        return
    staging.flush_and_unmount(mountinfo.canonical(folder))
    target.unlink()
    with suppress(OSError):  # Whatever a pod wrote there while nothing was mounted is kept.
        folder.rmdir()


def sweep(state_dir: Path, backend: str, listed: list[Locator], config: Config | None) -> None:
    """Cut off the volumes that Ubiquity connected and that this node no longer holds."""
    if not ROOT.is_dir() or backend != _backend(config or load_config()):
        return
    ids = {locator.id for locator in listed}
    for folder in filter(_is_volume_folder, sorted(ROOT.iterdir())):
        if _id(folder.name) not in ids:
            _cut_if_unmapped(state_dir, folder)
    try:
        write_atomically(_list_file(state_dir), "".join(f"{each}\n" for each in listed).encode())
    except OSError as error:
        log.warning("cannot save the locators of Ubiquity's volumes: %s", describe(error))


def _cut_if_unmapped(state_dir: Path, folder: Path) -> None:
    from flexdriver.node import scsi
    from flexdriver.node.san_paths import Finder

    # Ours are on the list by construction. These are missing from it after a mere slip in the config.
    finder = Finder(_id(folder.name), state_dir / "san" / "locks")
    if any(map(finder.is_ours, finder.ask(scsi.disks_that_were(_id(folder.name))).values())):
        log.warning(
            "the volume at %s is mapped here, but the backend does not know it; "
            "check that installation in the config is Ubiquity's instance name",
            folder,
        )
        return
    transport = _transport(state_dir, folder)
    transport.cut_off()
    # A dead mount waits for kubelet. Without it, a restarted container would write to the root disk.
    if not mountinfo.mounts_of(transport.device_numbers()):
        try:
            transport.remove()
        except DriverError as error:
            log.warning("cannot yet remove what is left of %s: %s", folder, error)


def _transport(state_dir: Path, folder: Path) -> Transport:
    """Devices are removed by identity, the same way for iSCSI and Fibre Channel. Sessions stay."""
    return transport_for(Locator.of("iscsi", _id(folder.name), 0, lun=0), state_dir)


def _folder_behind(target: Path) -> Path | None:
    try:
        folder = target.readlink()
    except OSError:
        return None
    return folder if _is_volume_folder(folder) else None


def _is_volume_folder(folder: Path) -> bool:
    return folder.parent == ROOT and bool(re.fullmatch("[0-9A-Fa-f]{16}|[0-9A-Fa-f]{32}", folder.name))


def _has_other_links(target: Path, folder: Path) -> bool:
    """A dead pod's link may be cleaned up while its successor uses the mount."""
    if target.parent.parent.name != "volumes" or len(target.parents) < 4:
        return False
    links = (pod / target.relative_to(target.parents[2]) for pod in target.parents[3].iterdir())
    return any(link != target and _folder_behind(link) == folder for link in links)


def _backend(config: Config) -> str | None:
    return next((each.name for each in config.all_backends() if each.driver == UBIQUITY_DRIVER), None)


def _id(wwn: str) -> str:
    return f"naa.{wwn.lower()}"


def _list_file(state_dir: Path) -> Path:
    return state_dir / "node" / "ubiquity-v1.locators"
