"""Works out what a command would run, from its words and the shell scripts that they name.

This is the only place in the pod that recognises torchrun by its name. It serves to choose a launcher before the
command has run. A call that it misses is still taken over, since `bootstrap/torchrun.py` hooks torch's `launch_agent`.
"""

from __future__ import annotations

import os
import os.path
import re
from collections.abc import Sequence
from dataclasses import dataclass

_TORCHRUN_MODULES = ("torch.distributed.run", "torch.distributed.launch")
_LAUNCHER_MODULES = (*_TORCHRUN_MODULES, "accelerate.commands.launch", "accelerate.commands.accelerate_cli")
LAUNCHER_PATTERN = re.compile(r"\btorchrun\b|torch\.distributed\.(run|launch)\b|\baccelerate[ .-](commands|launch)\b")
_PYTHON = re.compile(r"python[0-9.]*t?")
_HARMLESS_OPTION = re.compile(r"-[uOBbqs]+|-[WX].+")
_MAX_SCRIPT_BYTES = 1024 * 1024
_COMMENT = re.compile(r"(^|\s)#.*")


@dataclass(frozen=True)
class PythonCall:
    """A command line of the form `interpreter options [-m] target arguments`."""

    interpreter: str
    options: tuple[str, ...]
    is_module: bool
    target: str
    arguments: tuple[str, ...]


def parse_python(argv: Sequence[str]) -> PythonCall | None:
    """Parse a call of a script or module. Return None for any other command, or if an option affects imports."""
    if not _PYTHON.fullmatch(os.path.basename(argv[0])):
        return None
    at = 1
    while at < len(argv):
        word, options = argv[at], tuple(argv[1:at])
        if word in ("-W", "-X"):
            at += 2
        elif _HARMLESS_OPTION.fullmatch(word):
            at += 1
        elif word == "-m" and at + 1 < len(argv):
            return PythonCall(argv[0], options, True, argv[at + 1], tuple(argv[at + 2 :]))
        elif word.startswith("-m") and word != "-m":
            return PythonCall(argv[0], options, True, word[2:], tuple(argv[at + 1 :]))
        elif word.startswith("-"):
            return None
        else:
            return PythonCall(argv[0], options, False, word, tuple(argv[at + 1 :]))
    return None


def is_torchrun(argv: Sequence[str]) -> bool:
    call = parse_python(argv)
    if call is None:
        return os.path.basename(argv[0]) == "torchrun"
    return call.target in _TORCHRUN_MODULES if call.is_module else os.path.basename(call.target) == "torchrun"


def is_launcher(argv: Sequence[str]) -> bool:
    """Return whether the command is torchrun or `accelerate` itself, and so does nothing before or after its ranks."""
    call = parse_python(argv)
    if call is None:
        return os.path.basename(argv[0]) in ("torchrun", "accelerate")
    return call.is_module and call.target in _LAUNCHER_MODULES


def is_training_script(argv: Sequence[str]) -> bool:
    """Return whether the command is one rank, as opposed to something that starts ranks."""
    call = parse_python(argv)
    return call is not None and not is_torchrun(argv) and call.target not in _LAUNCHER_MODULES


def calls_program(command: Sequence[str], launcher: re.Pattern[str]) -> bool:
    """Return whether `launcher` matches the command, or a shell script that it names, outside comments."""
    words = " ".join(_COMMENT.sub("", word) for word in command)
    return any(launcher.search(text) for text in (words, *shell_scripts(words)))


def shell_scripts(text: str, folder: str = "") -> list[str]:
    """Return the contents of the shell scripts that `text` names, without their comments."""
    paths = (os.path.join(folder, word) for word in sorted(set(re.split(r"[\s;&|()'\"]+", text))))
    return list(filter(None, map(_read_shell_script, paths)))


def _read_shell_script(path: str) -> str:
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > _MAX_SCRIPT_BYTES:
            return ""
        with open(path, errors="replace") as file:
            text = file.read()
    except OSError:
        return ""
    return _COMMENT.sub("", text) if path.endswith(".sh") or re.match(r"#!.*sh\b", text) else ""
