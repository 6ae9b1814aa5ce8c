"""The compiled core, bound to the FFmpeg that PyAV has loaded."""

import os
from functools import cache

import av

try:
    import python_ops.media.video._core as core
except ModuleNotFoundError:
    raise ImportError(
        "the compiled core of dali-pipelines is not built for this Python: "
        "install the package with pip, or build it in place as the README says"
    ) from None

__all__ = ["bind_ffmpeg", "core"]

_LIBRARIES = "libavutil", "libavcodec", "libavformat", "libswscale"
KNOWN_VERSIONS = {(60, 62, 62, 9), (61, 63, 63, 10)}
"""The major versions of those in FFmpeg 8 and 9, whose structures csrc/ffmpeg.h declares."""


@cache
def bind_ffmpeg() -> None:
    """Called before the first video is opened, so that other data loads with any FFmpeg."""
    versions = tuple(av.library_versions[name][0] for name in _LIBRARIES)
    if versions not in KNOWN_VERSIONS:
        found = ", ".join(map("{} {}".format, _LIBRARIES, versions))
        raise ImportError(
            f"video needs PyAV with FFmpeg 8 or 9, but PyAV {av.__version__} has {found}: "
            "install one of its wheels, with pip install --force-reinstall 'av>=16.1,<20'"
        )
    modules = av.container.core, av.video.reformatter
    core.bind([os.fsencode(module.__file__ or "") for module in modules], av.error.err_check)
