"""The cause of a `Mismatch`, for code that does not know which sample it is working on."""

from python_ops.errors import BadData


class Misfit(BadData):
    """A sound sample that the options do not fit. They must change, so it is never skipped."""
