"""The command line, run as a user or Kubernetes would."""

import json
import os
import subprocess
import sys


class Driver:
    def __init__(self, folder):
        self.folder = folder
        self.config = folder / "config.toml"
        self.log = folder / "driver.log"
        self.volumes = folder / "state" / "volumes"
        self.env = {**os.environ, "FLEXDRIVER_CONFIG": str(self.config)}
        self.configure()

    def configure(self, more=""):
        self.config.write_text(f'state_dir = "{self.folder}/state"\nlog_file = "{self.log}"\n{more}')

    def run(self, *arguments, stdin=subprocess.DEVNULL):
        """As Kubernetes does, read stdout and stderr as one."""
        command = [sys.executable, "-m", "flexdriver", *arguments]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 120}
        return subprocess.run(command, env=self.env, stdin=stdin, **options)

    def call(self, *arguments):
        result = self.run(*arguments)
        reply = json.loads(result.stdout)
        assert result.returncode == (reply["status"] == "Failure")
        return reply

    def json(self, *arguments):
        result = self.run(*arguments, "--json")
        assert result.returncode == 0, result.stdout
        return json.loads(result.stdout)

    def refusal(self, *arguments):
        result = self.run(*arguments)
        assert (result.returncode, "Traceback" in result.stdout) == (1, False), result.stdout
        return result.stdout
