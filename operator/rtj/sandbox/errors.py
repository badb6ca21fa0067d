"""The sandbox's exception type."""


class SandboxError(Exception):
    """A failure that the user can fix. The message gives the cause and the remedy."""
