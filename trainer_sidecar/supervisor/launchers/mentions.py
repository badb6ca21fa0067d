"""Whether a command calls a launcher, as far as its words and the shell scripts that they name show."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

_MAX_SCRIPT_BYTES = 1024 * 1024
_COMMENT = re.compile(r"(^|\s)#.*")


def mentions(command: Sequence[str], launcher: re.Pattern[str]) -> bool:
    words = " ".join(_COMMENT.sub("", word) for word in command)
    return any(launcher.search(text) for text in (words, *shell_scripts(words)))


def shell_scripts(text: str, folder: str = "") -> list[str]:
    """Return the texts of those that a command names, without their comments."""
    paths = (os.path.join(folder, word) for word in sorted(set(re.split(r"[\s;&|()'\"]+", text))))
    return list(filter(None, map(_shell_script, paths)))


def _shell_script(path: str) -> str:
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > _MAX_SCRIPT_BYTES:
            return ""
        with open(path, errors="replace") as file:
            text = file.read()
    except OSError:
        return ""
    return _COMMENT.sub("", text) if path.endswith(".sh") or re.match(r"#!.*sh\b", text) else ""
