"""Parses the common calls of torchrun without importing torch.

torchrun imports torch before it reads its options, which takes several seconds for a CUDA build. A command that runs
again for each attempt would pay that at every restart. Any call in doubt is left to torchrun, which also words the
error for a wrong one.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_COUNT, _NUMBER, _WORD = r"[1-9][0-9]*", r"[0-9]+", r"[^-\s]\S*"
_VALUES = {
    "nproc_per_node": _COUNT,
    "nnodes": rf"(1:)?{_COUNT}",
    **dict.fromkeys(("node_rank", "master_port", "max_restarts"), _NUMBER),
    **dict.fromkeys(("master_addr", "rdzv_backend", "rdzv_endpoint", "rdzv_id"), _WORD),
}
_VARIABLE_PREFIX = "PET_"
# What pip, uv and conda write around the call of an entry point.
_ENTRY_POINT_LINE = re.compile(
    r"(#.*|import (re|sys)|from torch\.distributed\.run import main|if __name__ == .__main__.:"
    r"|(if |elif )?sys\.argv\[0\].*|sys\.exit\(main\(\)\))?"
)


class Launch(NamedTuple):
    nproc: int
    python_arguments: tuple[str, ...]


def is_entry_point(source: str) -> bool:
    """Return whether a script does nothing but call torchrun, unlike a wrapper of the same name."""
    return "main()" in source and all(_ENTRY_POINT_LINE.fullmatch(line.strip()) for line in source.splitlines())


def parse_call(arguments: Sequence[str], env: Mapping[str, str]) -> Launch | None:
    """Return what torchrun would launch, or None if the call has an option or a value that is not known here."""
    variables = (name for name in env if name.startswith(_VARIABLE_PREFIX))
    options = [(name.removeprefix(_VARIABLE_PREFIX).lower(), env[name]) for name in variables if name.isupper()]
    rest, is_module = list(arguments), False
    while rest and rest[0].startswith("-"):
        flag = rest.pop(0)
        if flag in ("-m", "--module"):
            is_module = True
        elif flag != "--standalone":
            name, equals, value = flag.partition("=")
            known = (each for each in _VALUES if name in (f"--{each}", f"--{each.replace('_', '-')}"))
            options.append((next(known, ""), value if equals or not rest else rest.pop(0)))
    if not rest or "--" in rest or not all(name in _VALUES and re.fullmatch(_VALUES[name], v) for name, v in options):
        return None
    return Launch(int(dict(options).get("nproc_per_node", 1)), ("-u", *["-m"] * is_module, *rest))
