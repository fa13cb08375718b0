"""The controller, killed at its Nth external step of provisioning or reclaiming. Usage: N ARGUMENT..."""

import itertools
import os
import signal
import sys
import threading

from flexdriver.__main__ import main
from flexdriver.kube.api import Api

_FILE_CHANGES = ("os.rename", "os.remove", "os.truncate")


def die_at(last):
    count = itertools.count(1)

    def step():
        if threading.current_thread().name.startswith(("provisioning", "reclaiming")) and next(count) == last:
            os.kill(os.getpid(), signal.SIGKILL)

    def request(*arguments, original=Api.request, **options):
        step()
        return original(*arguments, **options)

    Api.request = request
    sys.addaudithook(lambda event, _: event in _FILE_CHANGES and step())


if __name__ == "__main__":
    die_at(int(sys.argv.pop(1)))
    main()
