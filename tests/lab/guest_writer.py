"""Runs in a guest: appends numbered lines to FOLDER/records, each with fsync.

Usage: guest_writer.py FOLDER REPORT. REPORT holds the count of acknowledged lines, then any error.
After an error it stays, with its file open and dirty, as a database might.
"""

import itertools
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path


def report(path, text):
    Path(f"{path}.new").write_text(text)
    os.replace(f"{path}.new", path)


def main(folder, report_file):
    records = os.open(f"{folder}/records", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for number in itertools.count(1):
        try:
            os.write(records, f"{number}\n".encode())
            os.fsync(records)
        except OSError as error:
            with suppress(OSError):
                os.write(records, b"stale\n")
            report(report_file, f"{number - 1} {error.strerror}")
            signal.pause()
        report(report_file, str(number))
        time.sleep(0.1)


if __name__ == "__main__":
    main(*sys.argv[1:])
