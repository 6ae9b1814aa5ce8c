"""Routes for `doctor` that end its process. This imports little, so that a new one starts fast."""

import ctypes
import os


def examine(route, folder):
    if route.name == "crashes":
        ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE, so that it leaves no core file
        os.abort()
    if route.name == "hangs":
        ctypes.PyDLL(None).sleep(600)  # with the GIL held
    print("a line from DALI", flush=True)
    memory = {"free_gpu_bytes_before": 4 * 2**30, "free_gpu_bytes_after": 2**30}
    return {"route": route.name, "device": route.device, "ok": True, "detail": "", **memory}
