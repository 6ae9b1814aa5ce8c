"""The files in a tar shard."""

import unicodedata

import msgspec

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
BLOCK = 512
"""A tar is made of blocks of this many bytes."""


class Member(
    msgspec.Struct, array_like=True, frozen=True, omit_defaults=True, repr_omit_defaults=True
):
    name: str
    header: int
    start: int
    size: int
    header_crc: int | None
    """Tells, at each read, whether the shard still has this member here. `wds2idx` gives none."""
    sidecars: "tuple[Sidecar, ...]" = ()
    version: str = ""
    """Of the shard, when the sidecars were read. In any other they must be checked."""

    @property
    def stop(self) -> int:
        return self.start + self.size


class Sidecar(msgspec.Struct, array_like=True, frozen=True):
    """A member whose content was copied into an index, such as a video's text."""

    member: Member
    crc: int


class Listing(msgspec.Struct):
    """A shard's regular files, in order."""

    members: list[Member]
    damage: str = ""
    """Why the members after these cannot be listed; empty for a sound shard."""
    end: int = 0
    """Where the block of zeros is that ends a sound shard."""


def clean_name(name: str) -> str:
    """A member's name without "./", and with accents composed, as macOS does not write them."""
    name = "/".join(part for part in name.split("/") if part not in ("", "."))
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def is_macos_litter(name: str) -> bool:
    return name.rpartition("/")[2].startswith("._") or name.startswith("__MACOSX/")
