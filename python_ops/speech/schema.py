"""The fields of a row of speech, and the suffixes of its files."""

from python_ops.media.audio.compressed import CompressedReader
from python_ops.media.audio.files import read_audio
from python_ops.media.audio.timing import AudioRequest
from python_ops.rows.manifest import schema_of
from python_ops.storage.extents import Extent

SUFFIXES = (
    ".wav", ".flac", ".mp3", ".m4a", ".aac", ".ogg", ".oga", ".opus", ".sph", ".aif", ".aiff",
    ".wma", ".amr", ".mka",
)  # fmt: skip

SCHEMA = schema_of(
    noun="audio file",
    paths=("audio_filepath", "audio_filename"),
    aliases=("path", "audio", "audio_path", "file_name", "filename", "wav"),
    skip_field="_skipme",
    suffixes=SUFFIXES,
    folder_suffixes=SUFFIXES,
    member_suffixes=SUFFIXES,
)


def audio_seconds(compressed: CompressedReader, max_bytes: int, extent: Extent) -> float:
    """From its header where that can be trusted, and else by decoding it."""
    seconds = read_audio(extent, AudioRequest(0, 0, max_bytes), compressed, lambda: None)[2]
    if seconds is not None:
        return seconds
    whole = read_audio(extent, AudioRequest(0, None, max_bytes), compressed, lambda: None)
    return len(whole.samples) / whole.rate
