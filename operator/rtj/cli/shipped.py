"""`rtj files` and `rtj demo`: the chart, CRDs and examples that come with rtj, for users who have no checkout."""

import importlib.util
import os
import sys
from pathlib import Path

from rtj import shipped
from rtj.errors import RtjError

_DEMO_NEEDS = ("torch", "numpy")


def print_path(path: str) -> None:
    """Print the absolute path of `path`, which is relative to the folder of rtj's files."""
    _require(shipped.CHART)
    found = Path(os.path.normpath(shipped.ROOT / path))
    if not found.is_relative_to(shipped.ROOT) or not os.path.exists(found):
        raise RtjError(f"rtj comes with no {path!r}: name charts/rtj, crds, examples, or something in them.")
    # A shell reads this, so nothing in it may be escaped.
    sys.stdout.buffer.write(os.fsencode(found) + b"\n")
    sys.stdout.flush()


def exec_demo() -> None:
    """Replace this process with `examples/demo.py`."""
    script = _require(shipped.EXAMPLES / "demo.py")
    if missing := [name for name in _DEMO_NEEDS if importlib.util.find_spec(name) is None]:
        raise RtjError(f"The demo trains in this Python environment, so it needs: pip install {' '.join(missing)}")
    os.execv(sys.executable, [sys.executable, "-P", str(script)])


def _require(path: Path) -> Path:
    if not path.exists():
        raise RtjError("This copy of rtj has no chart or examples: install it from a wheel, an sdist or the checkout.")
    return path
