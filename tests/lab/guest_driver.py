"""flexdriver in a guest with no Kubernetes: the bundle, installed by install.sh and run by hand."""

import functools
import json
import sys

from tests.lab import driver_image, tools

CONFIG = "/etc/flexdriver/config.toml"
LOG = "/var/log/flexdriver.log"
_ENVIRONMENT = {"FLEXDRIVER_CONFIG": CONFIG}


@functools.cache
def bundle(share, extras):
    """Build the bundle into a lab's shared folder, and return where guests see it."""
    builder = driver_image.PACKAGE.parent / "packaging/build_bundle.py"
    tools.run(sys.executable, builder, "--extras", extras, share / f"bundle{extras}")
    return f"/share/bundle{extras}"


def options(name, fs_type="ext4", **more):
    """A call-out's JSON argument, as kubelet makes it for the PV of this name."""
    standard = {"fsType": fs_type, "pvOrVolumeName": name, "readwrite": "rw"}
    return json.dumps({f"kubernetes.io/{key}": value for key, value in standard.items()} | more)


class Driver:
    def __init__(self, guest, extras=""):
        self.guest = guest
        installer = f"{bundle(guest.lab.share, extras)}/install.sh"
        guest.run(installer, "--plugin-dir", "/plugins", "--bin-dir", "/usr/local/bin", timeout=300)
        guest.run("sync")

    def configure(self, config):
        self.guest.write(CONFIG, config)

    def cli(self, *arguments, timeout=180, **more):
        """Run a command, and return a CompletedProcess. A failure raises, unless `check=False`."""
        return self.guest.run("flexdriver", *arguments, env=_ENVIRONMENT, timeout=timeout, **more)

    def start(self, *arguments, log):
        return self.guest.start("flexdriver", *arguments, env=_ENVIRONMENT, log=log)

    def reply(self, *arguments):
        """Make a call-out, and return its reply, read as kubelet reads it."""
        result = self.cli(*arguments, check=False)
        reply = json.loads(result.stdout + result.stderr)
        assert result.returncode == (reply["status"] == "Failure"), result
        return reply

    def call(self, *arguments):
        """Make a call-out that must succeed, and return its reply."""
        reply = self.reply(*arguments)
        assert reply["status"] == "Success", f"{reply}\n{self.log()[-3000:]}"
        return reply

    def failure(self, *arguments):
        """Make a call-out that must fail, and return its message."""
        reply = self.reply(*arguments)
        assert reply["status"] == "Failure", reply
        return reply["message"]

    def attach(self, name):
        """Map a volume to this guest, and return its locator."""
        return self.call("attach", options(name), self.guest.name)["device"]

    def detach(self, name):
        self.call("detach", name, self.guest.name)

    def stage(self, name, locator, fs_type="ext4"):
        """Find and mount a mapped volume, and return where it is."""
        device = self.call("waitforattach", locator, options(name, fs_type))["device"]
        self.call("mountdevice", staging(name), device, options(name, fs_type))
        return staging(name)

    def unstage(self, name):
        self.call("unmountdevice", staging(name))

    def log(self):
        return self.guest.read(LOG) if self.guest.exists(LOG) else ""


def staging(name):
    return f"/mnt/staging/{name}"
