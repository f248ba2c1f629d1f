"""A process's peak memory."""

import resource
import sys


def peak_mebibytes():
    # Linux lets a child inherit ru_maxrss from its parent, which would hide the worker's own figure.
    if sys.platform == "linux":
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
