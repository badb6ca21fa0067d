"""Runs at the start of every Python process in the trainer container, then runs the sitecustomize that it hides."""

import os
import sys


def _run_hidden_sitecustomize() -> None:
    from importlib.machinery import PathFinder

    here = os.path.dirname(os.path.abspath(__file__))
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if os.path.abspath(entry) != here])
    if spec and spec.loader:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 10):  # noqa: UP036 (the command may also run an older Python)
        from trainer_sidecar.supervisor.bootstrap import startup

        startup.install_hooks()
        _run_hidden_sitecustomize()
        startup.hand_off_if_torchrun()
    else:
        _run_hidden_sitecustomize()
