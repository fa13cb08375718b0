"""The guests' disk image: Debian with open-iscsi, multipathd, udev and LIO, built on first use."""

import hashlib
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

REPOSITORY = Path(__file__).resolve().parents[2]
RELEASE = "bookworm"
PACKAGES = (
    *("udev", "kmod", "mount", "iproute2", "procps", "python3", "nftables", "dmsetup"),
    *("open-iscsi", "multipath-tools", "sg3-utils", "e2fsprogs", "xfsprogs"),
    *("user-mode-linux", "linux-image-amd64", "tiny-initramfs"),
)

# All that the image knows of the lab: everything else is read from the host at each boot.
INIT = """#!/bin/sh
export PATH=/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8
mount -t proc proc /proc
mount -t sysfs sys /sys
mkdir -p /share /repo
if [ "$lab_engine" = uml ]; then
    mount -t hostfs -o "$lab_share" none /share
    mount -t hostfs -o "ro,$lab_repo" none /repo
else
    modprobe -a 9pnet_virtio 9p virtio_net
    mount -t 9p -o trans=virtio,msize=262144 share /share
    mount -t 9p -o trans=virtio,msize=262144,ro,cache=loose repo /repo
fi
exec sh /repo/tests/lab/guest_boot.sh
"""


@dataclass(frozen=True)
class Image:
    """A root disk, with a kernel for each engine."""

    folder: Path

    @property
    def disk(self):
        return self.folder / "root.img"


def image(packages=()):
    """Return the image with these extra Debian packages, building it if nobody has yet."""
    packages = sorted({*PACKAGES, *packages})
    key = hashlib.sha256(repr((RELEASE, packages, INIT)).encode()).hexdigest()[:12]
    folder = REPOSITORY / "build" / "guests" / key
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not Image(folder).disk.exists():
            _build(folder, packages)
    return Image(folder)


def _build(folder, packages):
    root = folder / "root"
    shutil.rmtree(root, ignore_errors=True)
    _run(
        *("unshare", "--mount", "mmdebstrap", "--variant=apt", f"--include={','.join(packages)}"),
        "--dpkgopt=force-unsafe-io",
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in _UNUSED),
        *(RELEASE, root, _mirror()),
    )
    (version,) = (path.name for path in (root / "lib/modules").iterdir())
    _run(
        *("chroot", root, "mktirfs", "-o", "/initrd", "-m", "no", "-M", "no"),
        *("--include-modules=virtio_pci,virtio_blk,crc32c_generic,ext4", version),
    )
    (root / "initrd").replace(folder / "initrd")
    (root / f"boot/vmlinuz-{version}").replace(folder / "vmlinuz")
    (root / "usr/bin/linux.uml").replace(folder / "linux.uml")
    (modules,) = (root / "usr/lib/uml/modules").iterdir()
    modules.rename(root / "lib/modules" / modules.name)
    _run("chroot", root, "depmod", modules.name)
    (root / "lab-init").write_text(INIT)
    (root / "lab-init").chmod(0o755)
    _run("mke2fs", "-q", "-F", "-t", "ext4", "-d", root, folder / "new.img", "16G")
    shutil.rmtree(root)
    (folder / "new.img").replace(Image(folder).disk)


_UNUSED = (
    "/usr/share/doc/*",
    "/usr/share/man/*",
    "/usr/share/locale/*",
    *(
        f"/lib/modules/*/kernel/{part}/*"
        for part in ("sound", "drivers/gpu", "drivers/media", "drivers/net/wireless", "drivers/net/ethernet")
    ),
)


def _mirror():
    """The Debian mirror that this machine's apt uses."""
    query = ("--format", "$(REPO_URI)", "Origin: Debian", f"Codename: {RELEASE}")
    mirrors = _run("apt-get", "indextargets", *query).split()
    if not mirrors:
        raise RuntimeError(f"apt knows no mirror of Debian {RELEASE}: run `apt-get update`")
    return mirrors[0]


def _run(*argv):
    result = subprocess.run(argv, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"building the guest image: {argv[:3]} failed:\n{result.stderr[-4000:]}")
    return result.stdout
