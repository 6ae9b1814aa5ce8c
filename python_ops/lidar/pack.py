"""Clips rewritten without compression, so that a window is a direct read."""

import zipfile
from collections.abc import Collection
from typing import BinaryIO

from python_ops.lidar.archive import Archive, MemberReader

FORMAT = b"dali-pipelines packed clip, version 1"
"""The zip comment. A packed clip is an ordinary NPZ file, so no reader depends on it."""


def packed_size(archive: Archive) -> int:
    """Within a few bytes a member."""
    members = archive.zip.infolist()
    return 22 + len(FORMAT) + sum(m.file_size + 96 + 2 * len(m.filename) for m in members)


def contents(archive: Archive) -> list[tuple[str, int, int]]:
    """Equal for a clip and its packed copy."""
    return [(member.filename, member.file_size, member.CRC) for member in archive.zip.infolist()]


def write_packed(archive: Archive, out: BinaryIO, only: Collection[str] | None = None) -> None:
    """Copy the members byte for byte, checking their CRCs."""
    with zipfile.ZipFile(out, "w") as packed:
        packed.comment = FORMAT
        for info in archive.zip.infolist():
            if only is None or info.filename.removesuffix(".npy") in only:
                _append(packed, out, archive.stream(info, check=True), info)


def _append(
    packed: zipfile.ZipFile, out: BinaryIO, stream: MemberReader, source: zipfile.ZipInfo
) -> None:
    """`packed.open` would work the CRC out again, which takes a third as long as inflating."""
    info = zipfile.ZipInfo(source.filename)
    info.CRC, info.file_size, info.compress_size = source.CRC, source.file_size, source.file_size
    info.header_offset, info.external_attr = out.tell(), 0o600 << 16
    out.write(info.FileHeader(zip64=True))
    out.writelines(stream.pieces(stream.remaining))
    stream.finish()
    packed.filelist.append(info)
    packed.start_dir = out.tell()
