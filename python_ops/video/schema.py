"""The fields of a video row, and the suffixes of its files."""

from python_ops.media.video.container import open_video
from python_ops.rows.manifest import schema_of
from python_ops.storage.extents import Extent

VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".flv", ".wmv", ".3gp",
)  # fmt: skip
"""These mark a shard's member as a video."""
LOOSE_SUFFIXES = (*VIDEO_SUFFIXES, ".ogv", ".mts", ".m2ts", ".mxf")
"""These mark a file outside a shard as one."""
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
"""A still image is a clip of one frame."""

SCHEMA = schema_of(
    noun="video",
    paths=("video_filepath", "video_filename"),
    aliases=("path", "video", "video_path", "file_name", "filename"),
    sound_field="audio_filepath",
    suffixes=(*LOOSE_SUFFIXES, *IMAGE_SUFFIXES),
    folder_suffixes=LOOSE_SUFFIXES,
    member_suffixes=VIDEO_SUFFIXES,
)


def video_seconds(extent: Extent) -> float | None:
    with open_video(extent) as video:
        return video.declared_seconds
