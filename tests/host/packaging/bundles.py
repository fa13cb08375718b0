"""Real bundles of several versions, and the commands that install and call them."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[3]
CACHE = PROJECT / "build/bundle-cache"
DEADLINE = 300


def run(*command, **options):
    """Run a command with stderr folded into stdout, as Kubernetes does."""
    options.setdefault("env", clean_environment())
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=DEADLINE, **options
    )


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


def clean_environment(**extra):
    kept = {key: value for key, value in os.environ.items() if not key.startswith("FLEXDRIVER_")}
    return kept | {key: str(value) for key, value in extra.items()}


def call(*command, **options):
    """Return a call-out's reply, having checked that it is all of the output and fits the exit code."""
    done = run(*command, **options)
    reply = json.loads(done.stdout)
    assert done.returncode == (reply["status"] == "Failure"), done.stdout
    return reply


def copy_project(target, version=None):
    for name in ("flexdriver", "packaging"):
        shutil.copytree(PROJECT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("install.sh", "setup.cfg", "LICENSE"):
        shutil.copy(PROJECT / name, target)
    if version:
        module = target / "flexdriver/__init__.py"
        module.write_text(re.sub(r'__version__ = ".*"', f'__version__ = "{version}"', module.read_text()))
    return target


def build(project, out, *flags, cache=CACHE):
    succeed(sys.executable, project / "packaging/build_bundle.py", "--cache", cache, *flags, out)
    return out


@functools.cache
def bundle_of(version, folder):
    """Return a bundle that calls itself this version; built once for each folder."""
    return build(copy_project(folder / f"source-{version}", version), folder / f"bundle-{version}")


def bundled_python(folder):
    """Return the command that runs the Python of a built or installed driver."""
    bundle = Path(folder, ".bundle")
    return [bundle / "lib/ld.so", "--library-path", bundle / "lib", bundle / "bin/python", "-ISB"]


def tree(folder):
    """Describe everything below a folder, such that two equal installs compare equal."""
    return {str(path.relative_to(folder)): _describe(path) for path in folder.rglob("*")}


def _describe(path):
    if path.is_symlink():
        return os.readlink(path)
    return path.stat().st_mode, None if path.is_dir() else hash(path.read_bytes())


class Machine:
    """A plugin directory, a config and a state directory below one folder."""

    def __init__(self, root):
        (root / "volumes").mkdir(parents=True)
        self.root = root
        self.plugins = root / "plugins"
        self.folder = self.plugins / "flexdriver~local"
        self.driver = self.folder / "local"
        self.config = root / "config.toml"
        self.configure()

    def configure(self, extra=""):
        self.config.write_text(
            f'state_dir = "{self.root}/state"\nlog_file = "{self.root}/log"\n'
            f'[backends.local]\ntype = "loop"\npath = "{self.root}/volumes"\n{extra}'
        )

    def install_command(self, bundle, *flags):
        return [bundle / "install.sh", "--plugin-dir", self.plugins, "--config", self.config, *flags]

    def install(self, bundle, *flags):
        return succeed(*self.install_command(bundle, *flags))

    def add_volume(self, name):
        with (self.root / f"volumes/{name}.img").open("wb") as image:
            image.truncate(2**25)

    def version(self):
        return succeed(self.driver, "--version").split()[-1]

    def bundles(self):
        return sorted(self.folder.glob(".bundle-*"))


def options(volume):
    return json.dumps(
        {
            "kubernetes.io/fsType": "ext4",
            "kubernetes.io/pvOrVolumeName": volume,
            "kubernetes.io/readwrite": "rw",
        }
    )
