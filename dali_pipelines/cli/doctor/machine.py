"""What `doctor` says about the machine."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
from importlib import metadata
from typing import Any

import av
import numpy as np
import torch
from nvidia import dali

from dali_pipelines.engine.cuda import nvdec_engines
from dali_pipelines.engine.placement import resolve_workers
from python_ops.errors import redact

_RELEVANT = re.compile(r"(CUDA|NVIDIA)_VISIBLE_DEVICES$|NVIDIA_DRIVER_CAPABILITIES$|DALI_")
_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH", re.I)
_DRIVER_SECONDS = 20


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def describe() -> dict[str, Any]:
    """All that can be told without using a GPU."""
    return {
        "dali-pipelines": metadata.version("dali-pipelines"),
        "Python": platform.python_version(),
        "PyTorch": f"{torch.__version__}, CUDA {torch.version.cuda or 'not built in'}",
        "DALI": dali.__version__,
        "PyAV": f"{av.__version__}, FFmpeg {av.ffmpeg_version_info}",
        "NumPy": np.__version__,
        "OS": platform.platform(),
        "CPUs": {"all": os.cpu_count(), "usable": resolve_workers(None, 1)},
        "driver": _driver(),
        "GPUs": ", ".join(map(torch.cuda.get_device_name, range(gpu_count()))) or "none",
        "NVDEC": _nvdec_library(),
        "environment": {
            name: "(hidden)" if _SECRET.search(name) else redact(value)
            for name, value in sorted(os.environ.items())
            if _RELEVANT.match(name)
        },
    }


def describe_gpu(index: int) -> dict[str, Any]:
    """This makes a CUDA context on it."""
    properties = torch.cuda.get_device_properties(index)
    return {
        "name": properties.name,
        "memory_bytes": properties.total_memory,
        "compute_capability": f"{properties.major}.{properties.minor}",
        "nvdec_engines": nvdec_engines(index),
    }


def _driver() -> str:
    if not shutil.which("nvidia-smi"):
        return "not found"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=_DRIVER_SECONDS)
    except subprocess.TimeoutExpired:
        return f"nvidia-smi gave no answer in {_DRIVER_SECONDS} s"
    return (answer.stdout or answer.stderr).strip().partition("\n")[0]


def _nvdec_library() -> str:
    try:
        ctypes.CDLL("libnvcuvid.so.1")
    except OSError:
        return "libnvcuvid.so.1 not found (a container needs NVIDIA_DRIVER_CAPABILITIES=all)"
    return "libnvcuvid.so.1 found"
