"""Load sources under a memory cap. Print each one's DataError, and how far the peak memory has grown."""

import json
import resource
import sys

import psutil

import rlpipe


def peak():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    cap = psutil.Process().memory_info().data + int(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    for source in sys.argv[2:]:
        before, message = peak(), "loaded"
        try:
            rlpipe.load(source)[:]
        except rlpipe.DataError as error:
            message = str(error)
        print(json.dumps([message, peak() - before]), flush=True)
