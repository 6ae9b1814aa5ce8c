"""Arguments that are too costly to send with every call."""


class Resident:
    """A helper process is sent such a dataclass once, and keeps it with whatever it has built."""
