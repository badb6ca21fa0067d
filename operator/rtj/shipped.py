"""Locates the chart, CRDs and examples that come with rtj: inside an installed package, or else in the checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_COPIES = _PACKAGE / "files"  # setup.py creates this folder when it builds a wheel

ROOT = _COPIES if _COPIES.is_dir() else _PACKAGE.parent.parent
CHART = ROOT / "charts/rtj"
EXAMPLES = ROOT / "examples"
