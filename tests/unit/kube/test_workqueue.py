import queue
import threading

from flexdriver.errors import BusyError
from flexdriver.kube.workqueue import WorkQueue


def test_a_key_that_comes_while_it_is_handled_is_handled_once_more_and_holds_up_no_other():
    seen, go_on = queue.Queue(), threading.Event()
    work = WorkQueue("test", lambda key: (seen.put(key), key == "slow" and go_on.wait(30)), workers=3)
    work.start()
    work.add("slow")
    assert seen.get(timeout=30) == "slow"
    for key in "slow", "slow", "other":
        work.add(key)
    assert seen.get(timeout=30) == "other"
    go_on.set()
    assert seen.get(timeout=30) == "slow"
    work.add("last", after=0.1)
    assert seen.get(timeout=30) == "last"


def test_a_failure_is_tried_again():
    tries, done = [], threading.Event()

    def handle(key):
        tries.append(key)
        if len(tries) < 3:
            raise BusyError("not yet")
        done.set()

    work = WorkQueue("test", handle, workers=1, max_retry=0.01)
    work.start()
    work.add("key")
    assert done.wait(30)
    assert tries == ["key"] * 3
