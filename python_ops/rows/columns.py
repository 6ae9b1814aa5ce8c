"""The columns that a loader knows, and how other people's rows are given those names."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from python_ops import arguments
from python_ops.errors import BadData


@dataclass(frozen=True)
class Schema:
    """The columns that a loader knows."""

    paths: tuple[str, ...]
    """The columns for the media file's path, the usual one first. A header must have one."""
    known: Collection[str] = field(repr=False)  # A set prints in any order, and this is in keys.
    seconds: Collection[str]
    """The columns of times, whose numbers may have a decimal comma."""
    numeric: Collection[str] = ()
    """The columns whose cells are read as JSON numbers or lists. All others stay text."""
    aliases: tuple[str, ...] = ()
    """What other tools call the path. One serves if it is the only one, and `paths` are absent."""
    files: Collection[str] = ()
    """All columns that name a file."""
    suffixes: tuple[str, ...] = ()
    """Of the media files, in lower case."""
    folder_suffixes: tuple[str, ...] = ()
    """Those that make a file under a folder a row."""
    member_suffixes: tuple[str, ...] = ()
    """Those that make a member of a WebDataset shard a row."""
    noun: str = "file"
    """What errors call a media file."""
    sound_field: str | None = None
    """The column for a second file, which holds the media file's sound."""
    skip_field: str | None = None
    """A row in which this is true is left out."""


@dataclass(frozen=True)
class Columns:
    """The option `columns`, checked."""

    names: tuple[str, ...] = ()
    """Of a table that has no header."""
    renames: tuple[tuple[str, str], ...] = ()
    """Pairs of the loader's name for a field, and the data's."""

    @classmethod
    def of(cls, given: Any, schema: Schema) -> "Columns":
        if given is None:
            return cls()
        example = f"{{{schema.paths[0]!r}: 'clip'}}"
        words = [*given, *given.values()] if isinstance(given, Mapping) else given
        is_listed = isinstance(words, Sequence) and not isinstance(words, str)
        if not (is_listed and words and all(isinstance(word, str) and word for word in words)):
            arguments.refuse("columns", given, f"a list of names, or a mapping such as {example}")
        if isinstance(given, Mapping):
            if any(new not in schema.known and old in schema.known for new, old in given.items()):
                arguments.refuse("columns", given, f"the other way round, as in {example}")
            return cls(renames=tuple(given.items()))
        if len(set(given)) < len(given) or not path_column(given, schema):
            arguments.refuse(
                "columns", given, f"different names, of which one is {schema.paths[0]}"
            )
        return cls(names=tuple(given))

    def applied_to(self, schema: Schema) -> Schema:
        """A schema that also knows the columns by the data's names."""

        def theirs(ours: Collection[str]) -> tuple[str, ...]:
            return (*(old for new, old in self.renames if new in ours), *ours)

        known = {*schema.known, *(old for _, old in self.renames)}
        paths, seconds, numeric = map(theirs, (schema.paths, schema.seconds, schema.numeric))
        return replace(schema, known=known, paths=paths, seconds=seconds, numeric=numeric)

    def renamed(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The fields keep their own names too."""
        return fields | {new: fields[old] for new, old in self.renames if old in fields}

    def check_found(self, seen: Collection[str]) -> None:
        """`seen` are the fields of all rows. A mistyped name would leave its field empty."""
        for new, old in self.renames:
            if seen and old not in seen and new not in seen:
                found = sorted(seen)[:30]
                raise BadData(f"has no field {old!r}, which columns names; its fields are {found}")


def path_column(names: Collection[str], schema: Schema) -> str | None:
    """Which of the names is that of the media file."""
    if own := next((name for name in schema.paths if name in names), None):
        return own
    aliases = [name for name in schema.aliases if name in names]
    if len(aliases) > 1:
        raise BadData(
            f"has both {aliases[0]!r} and {aliases[1]!r}: say which is the file, as with "
            f"columns={{{schema.paths[0]!r}: {aliases[0]!r}}}"
        )
    return aliases[0] if aliases else None
