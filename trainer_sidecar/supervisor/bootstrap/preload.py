"""Chooses and imports the libraries that the fork server holds, and checks that the result is safe to fork.

Forking is unsafe if a library has read a variable that differs between ranks, if CUDA is initialized, if one of the
script's modules has the name of a loaded one, or if a forked test process (the canary) can't compute. The variables
that each library reads are recorded, so that `import_guard.py` can tell when a script sets one of them too late.

*Extras* are modules that the libraries import only on first use. The server does without those that prove unsafe.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import pkgutil
import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trainer_sidecar.supervisor.command_line import PythonCall
from trainer_sidecar.telemetry import cuda

# The first optimizer imports torch._dynamo, which takes as long as torch itself.
_ALWAYS = ("numpy", "torch", "torch._dynamo")
# Only libraries that neither read their rank nor touch CUDA on import belong here: not Lightning or DeepSpeed.
_IF_THE_SCRIPT_IMPORTS = ("transformers", "accelerate")

_PER_RANK = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_(RUN_ID|RESTART_COUNT)"
)
_FROM_TRANSFORMERS = re.compile(r"^from transformers[\w.]* import (\([\w\s,]+\)|[\w, ]+)", re.MULTILINE)
_COMPILES = re.compile(r"(?<!\bre)\.compile\b")
# Without this, a rank's first compilation would also hash all of torch's and Triton's files, for its cache keys.
_PREPARE_INDUCTOR = """
import torch._inductor.compile_fx
from torch._inductor import codecache
from torch._inductor.runtime import triton_compat
codecache.torch_key()
if hasattr(triton_compat, "triton_key") and triton_compat.HAS_TRITON:
    triton_compat.triton_key()
"""
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"  # with it, `torch.cuda.is_available` leaves CUDA alone
_CANARY_DIED = "a forked test process could not compute; the pod's log has its error"
_CANARY_SECONDS = 120
_SCRIPT_CHARACTERS = 1 << 20  # how much of the script is searched; an import after that is merely not preloaded


class UnsafeToFork(Exception):
    pass


class UnsafeExtra(Exception):
    """An import can't be undone, so the server must exec itself again with only the first `safe_count` extras."""

    def __init__(self, safe_count: int) -> None:
        self.safe_count = safe_count


def preload(call: PythonCall, max_extras: int | None = None) -> dict[str, set[str]]:
    """Import the libraries, and return the environment variables that each one read as it loaded."""
    if not call.is_module and not os.path.isfile(call.target):
        raise UnsafeToFork(f"{call.target} is not a file")
    if importlib.util.find_spec("torch") is None:
        raise UnsafeToFork(f"{sys.executable} has no torch")
    source = _source_of(call)
    reads = _import_libraries(source)
    _check_safety(call, reads)
    extras = _extras_for(source)[:max_extras]
    for count, (library, statement) in enumerate(extras):
        try:
            _import_extra(statement, source, reads.setdefault(library, set()))
            _check_safety(call, reads)
        except Exception as error:
            raise UnsafeExtra(count) from error
    if not _canary_succeeds():
        raise UnsafeExtra(0) if extras else UnsafeToFork(_CANARY_DIED)
    return reads


def _import_libraries(source: str) -> dict[str, set[str]]:
    reads: dict[str, set[str]] = {}
    try:
        for name in (*_ALWAYS, *(name for name in _IF_THE_SCRIPT_IMPORTS if _imports(source, name))):
            if importlib.util.find_spec(name):
                with _recording_reads() as reads[name]:
                    importlib.import_module(name)
        from trainer_sidecar.training.preload import import_ahead

        with _recording_reads() as callback_reads:
            import_ahead()
    except Exception as error:
        raise UnsafeToFork(f"preloading failed with {type(error).__name__}: {error}") from error
    reads["torch"] |= callback_reads
    return reads


def _extras_for(source: str) -> list[tuple[str, str]]:
    """Return each extra's statement, with the library whose import the guard is to wait for.

    Extras import whatever optional packages are installed, and those may be unsafe to fork.
    """
    extras = []
    if "transformers" in sys.modules:
        extras.append(("transformers", "import transformers.modeling_utils"))
        extras += [("transformers", found[0]) for found in _FROM_TRANSFORMERS.finditer(source)]
    if _COMPILES.search(source):
        extras.append(("torch._inductor.compile_fx", _PREPARE_INDUCTOR))
    return extras


def _import_extra(statement: str, source: str, reads: set[str]) -> None:
    threads = threading.active_count()
    with _nvml_based_cuda_check(), _recording_reads() as new:
        exec(statement, {})
    new -= {_ASK_NVML, "CUDA_VISIBLE_DEVICES", *reads}  # torch reads these two again at each use
    if threading.active_count() > threads or any(re.search(rf"""['"]{re.escape(name)}['"]""", source) for name in new):
        raise UnsafeToFork("it starts a thread, or reads a variable that the script may set")
    reads |= new


def _check_safety(call: PythonCall, reads: Mapping[str, set[str]]) -> None:
    for name, variables in reads.items():
        if per_rank := sorted(filter(_PER_RANK.fullmatch, variables)):
            raise UnsafeToFork(f"{name} reads {per_rank[0]} when it is imported")
    for module in pkgutil.iter_modules([script_folder(call)]):
        if _is_shadowed_by(module.name, script_folder(call)):
            raise UnsafeToFork(f"the script's own module {module.name} has the name of one that torch imports")
    if cuda.is_initialized():  # a child would only find no GPU, and might train on the CPU
        raise UnsafeToFork("CUDA was initialized before the script ran, as by a sitecustomize or a .pth file")


def script_folder(call: PythonCall) -> str:
    """Return what Python would put first on `sys.path`."""
    return os.getcwd() if call.is_module else os.path.dirname(os.path.realpath(call.target))


def _is_shadowed_by(name: str, folder: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or not spec.has_location or name in ("__main__", "sitecustomize", "trainer_sidecar"):
        return False
    return not os.path.realpath(spec.origin).startswith(os.path.join(folder, name))


def _source_of(call: PythonCall) -> str:
    path = call.target.replace(".", "/") + ".py" if call.is_module else call.target
    try:
        with open(path, errors="replace") as file:
            return file.read(_SCRIPT_CHARACTERS)
    except OSError:
        return ""


def _imports(source: str, name: str) -> bool:
    return bool(re.search(rf"^(import|from) {name}\b", source, re.MULTILINE))


@contextmanager
def _nvml_based_cuda_check() -> Iterator[None]:
    before = os.environ.get(_ASK_NVML)
    os.environ[_ASK_NVML] = "1"
    yield
    del os.environ[_ASK_NVML]
    if before is not None:
        os.environ[_ASK_NVML] = before


@contextmanager
def _recording_reads() -> Iterator[set[str]]:
    """Yield a set that collects the names that are looked up in `os.environ`."""
    reads: set[str] = set()
    environ_type: Any = type(os.environ)
    get, copy = environ_type.__getitem__, environ_type.copy
    listed: dict[int, object] = {}  # by identity: `dict(os.environ)` looks up the objects that `keys` gave it

    def recording_get(environ: object, name: str) -> object:
        if id(name) not in listed:
            reads.add(os.fsdecode(name))
        return get(environ, name)

    def listing_keys(environ: Any) -> object:
        names = dict.fromkeys(environ)
        listed.update((id(name), name) for name in names)
        return names.keys()

    environ_type.__getitem__ = recording_get
    # Listing all variables is no read of each. tqdm and fsspec do that to find their own.
    environ_type.keys = listing_keys
    environ_type.copy = lambda environ: {name: get(environ, name) for name in environ}
    environ_type.items = lambda environ: environ.copy().items()
    try:
        yield reads
    finally:
        environ_type.__getitem__, environ_type.copy = get, copy
        del environ_type.items, environ_type.keys  # they are inherited


def _canary_succeeds() -> bool:
    """Compute in a fork. If an import has started a thread pool or touched CUDA, only a child hangs or raises."""
    pid = os.fork()
    if pid == 0:
        try:
            signal.alarm(_CANARY_SECONDS)
            import torch

            torch.ones(256, 256).matmul(torch.ones(256, 256)).exp().sum()
            if torch.cuda.is_available():
                torch.ones(1, device="cuda").item()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return not os.waitpid(pid, 0)[1]
