"""Naming a format or codec that we cannot decode, from the file's bytes: PyAV gives no name."""

import re

from python_ops.errors import BadData
from python_ops.storage.extents import Extent

_SEARCHED_BYTES = 2**20
_FORMATS = {
    b"MThd": "MIDI",
    b"#!SILK": "SILK",
    b"\x02#!SILK": "SILK",
    b"\x03ds2": "DSS Pro",
    b"\xc0\xde\xc2": "Codec 2",
    b"OFR ": "OptimFROG",
    b"ajkg": "Shorten",
    b"\xac\x40": "AC-4",
    b"\xac\x41": "AC-4",
    b"\x1f\x8b": "gzip",
    b"PK\x03\x04": "ZIP",
    b"\x93NUMPY": "NumPy",
    b"version https://git-lfs": "a Git LFS pointer",
}
_SUPPORTED = re.compile(
    rb"RIF[FX]|RF64|riff|FORM|caff|\.snd|fLaC|OggS|ID3|\xff[\xe0-\xff]|\x1aE\xdf\xa3|0&\xb2u|\x0bw"
    rb"|wvpk|.{4}(ftyp|moov|mdat)",
    re.DOTALL,
)
_AIFF_CODECS = re.compile(rb"NONE|sowt|twos|raw |in24|in32|fl32|fl64|[au]law|ima4|GSM ", re.I)
# Where each container names its codec.
_CODECS = {
    "SPHERE": rb"\ANIST_1A.*?sample_coding -s\d+ ([!-~]+)",
    "CAF": rb"\Acaff.{4}desc.{16}([ -~]{4})",
    "AIFF": rb"\AFORM.{4}AIFC.*?COMM.{22}([ -~]{4})",
    "Matroska": rb"\A\x1aE\xdf\xa3.*?\x86[\x83-\xbf](A_[\w/.-]+)",
    "Ogg": rb"\AOggS.{22}\x01.[^ -~]?([ -~]{4,8})",
    "MP4": rb"smhd.{0,200}?stsd.{12}([ -~]{4})",
}
_WAV_TAG = rb"\ARIFF.{4}WAVE.*?fmt .{4}(..)"


class Unsupported(BadData):
    """A file that may be intact, but is in a format or codec that we have no decoder for."""

    def __init__(self, name: str) -> None:
        remedy = "sph2pipe -p -f wav" if "SPHERE" in name else "another program, to WAV or FLAC"
        super().__init__(f"is {name}, which is unsupported: convert it with {remedy}")


def format_name(extent: Extent) -> str | None:
    """For a file that FFmpeg cannot open. None if the format is supported: the file is damaged."""
    head = extent.read(0, min(extent.size, 512))
    if head.startswith(b"NIST_1A") or (head[8:12] == b"AIFC" and not _AIFF_CODECS.search(head)):
        return codec_name(extent)
    if _SUPPORTED.match(head):
        return None
    unknown = f"in an unknown format that starts with {head[:8]!r}"
    return next((name for magic, name in _FORMATS.items() if head.startswith(magic)), unknown)


def codec_name(extent: Extent) -> str | None:
    """For a file that FFmpeg opens, but has no decoder for. An MP4 may name it at its end."""
    size = min(extent.size, _SEARCHED_BYTES)
    data = extent.read(0, size) + extent.read(extent.size - size, size)
    if found := re.match(_WAV_TAG, data, re.DOTALL):
        return f"WAV with the codec 0x{int.from_bytes(found[1], 'little'):04X}"
    for container, pattern in _CODECS.items():
        if found := re.search(pattern, data, re.DOTALL):
            return f"{container} with the codec {found[1].decode().strip()}"
    return None
