"""What a command raises to fail. `main` prints the message and exits with 1."""

from rtj.errors import CliError as CliError


class UnreachableError(CliError):
    """The API server did not answer, or broke off. It may do better in a moment."""


class ApiError(CliError):
    """The API server said no."""

    def __init__(self, sentence: str, code: int, said: str, about_object: bool = False) -> None:
        super().__init__(sentence)
        self.code = code
        self.said = said  # the server's own words
        self.about_object = about_object  # tells a missing object from a missing kind of object


def is_passing(error: CliError) -> bool:
    """Say whether a command that runs for days should try again."""
    return isinstance(error, UnreachableError) or (
        isinstance(error, ApiError) and (error.code >= 500 or error.code in (410, 429))
    )
