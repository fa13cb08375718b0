"""The bundle's ctypes.util. The standard one asks the host's ldconfig for the host's libraries."""

import os
import sys


def find_library(name: str) -> str | None:
    """Return the path of a library in the bundle, such as libudev for "udev"."""
    folder = os.path.join(os.path.dirname(os.path.dirname(sys.executable)), "lib")
    for file in sorted(os.listdir(folder)):
        if file.startswith(f"lib{name}.so"):
            return os.path.join(folder, file)
    return None
