"""Work that goes on beside a test or a benchmark."""

import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def in_background(work):
    """Run `work(is_over)` on a thread. The event is set when the block ends, and the work must then return.

    Its failure is raised after the block. It is also printed at once, as the block may wait for the work.
    """
    is_over = threading.Event()

    def run():
        try:
            work(is_over)
        except Exception:
            traceback.print_exc()
            raise

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run)
        try:
            yield
        finally:
            is_over.set()
        running.result()
