"""`rtj convert`: reads the files, and prints the manifests and the warnings that `rtj.convert` makes of them."""

from pathlib import Path
from typing import NoReturn

import typer

from rtj import convert as converter
from rtj.cli import inputs
from rtj.convert.yaml_limits import MAX_MEBIBYTES

_STDIN = "-"


def print_converted(files: list[str]) -> None:
    try:
        conversion = converter.convert([converter.Source(_name(file), _read(file)) for file in files])
    except converter.BadManifestError as error:
        _fail(str(error))
    typer.echo(conversion.text.encode(), nl=False)  # kubectl reads UTF-8, whatever the locale
    for warning in conversion.warnings:
        typer.echo(warning, err=True)


def _name(file: str) -> str:
    return "stdin" if file == _STDIN else file


def _read(file: str) -> str:
    try:
        return inputs.read_text(None if file == _STDIN else Path(file), MAX_MEBIBYTES)
    except inputs.TooLongError as error:
        _fail(f"{_name(file)} is {error}: check that it is a manifest, or split it.")
    except OSError as error:
        _fail(f"Can't read {_name(file)}: {error.strerror}.")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        _fail(f"{_name(file)}:{line}: this is not UTF-8: save the file in that encoding.")


def _fail(message: str) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(1)
