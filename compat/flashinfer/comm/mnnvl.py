"""A base class that engines derive from as they load."""


class CommBackend:
    """Nothing in Octavo takes one."""
