"""What Linux counts for the library's threads in this process."""

import time
from pathlib import Path

from harness import eventually


def library_threads(name="tf-", files=("status",)):
    for task in Path("/proc/self/task").iterdir():
        lines = [line.partition(":") for file in files for line in (task / file).read_text().splitlines()]
        fields = {key: value.strip() for key, _, value in lines}
        if fields["Name"].startswith(name):
            yield fields


def wake_ups(name="tf-"):
    return sum(int(thread["voluntary_ctxt_switches"]) for thread in library_threads(name))


def assert_wakes_link_threads(call):
    """An idle one reads nothing, except for its event descriptor when a nap is ended early."""

    def reads():
        return {thread["Pid"]: thread["syscr"] for thread in library_threads("tf-link", ("status", "io"))}

    def threads_that_read_after(action):
        before = reads()
        action()
        time.sleep(0.05)
        return [thread for thread, count in reads().items() if count != before[thread]]

    eventually(lambda: not threads_that_read_after(lambda: None))
    eventually(lambda: threads_that_read_after(call))
