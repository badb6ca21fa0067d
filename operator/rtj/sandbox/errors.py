"""The one error that the sandbox raises on purpose."""


class SandboxError(Exception):
    """Something that the user can put right. The message says what, and how."""
