"""Runs at the start of every Python process in the trainer container, and then runs the image's own sitecustomize."""

import os
import sys


def _run_the_hidden_one() -> None:
    from importlib.machinery import PathFinder

    here = os.path.dirname(os.path.abspath(__file__))
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if os.path.abspath(entry) != here])
    if spec and spec.loader:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 10):  # noqa: UP036 (a preamble may use any Python)
        from trainer_sidecar.supervisor.bootstrap import startup

        startup.run()
    _run_the_hidden_one()
