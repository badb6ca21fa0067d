"""The base of the errors that are meant for a user. The `rtj` command prints their message and exits with 1."""


class RtjError(Exception):
    """A failure that the user can act on. The message is one plain sentence that ends with the remedy."""
