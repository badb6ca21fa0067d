"""Makes the caller's files in the shared folder writable for pods. It runs on the host until the sandbox ends.

    python -m rtj.sandbox.sharing FOLDER PID

The folder's default ACL overrides a umask, but `cp`, `tar` and `git` set explicit modes such as 0755. So this process
watches the tree with inotify and widens those modes. Pods can change the tree at any time, so it never follows a link.
"""

import contextlib
import os
import select
import stat
import struct
import sys
from collections.abc import Iterator

from rtj.sandbox.namespaces import libc

_ATTRIBUTES, _MOVED_TO, _CREATED, _OVERFLOW, _IGNORED = 0x4, 0x80, 0x100, 0x4000, 0x8000
_EVENT = struct.Struct("iIII")

_Names = tuple[bytes, ...]
"""A path below the shared folder."""


def shared_mode(mode: int) -> int:
    """Return `mode` with write permission for all, if all may read the file and its owner may write to it.

    Private, read-only, setuid and setgid files keep their mode.
    """
    runs_as_owner = stat.S_ISREG(mode) and mode & (stat.S_ISUID | stat.S_ISGID)
    is_shared = mode & stat.S_IROTH and mode & stat.S_IWUSR and not runs_as_owner
    return stat.S_IMODE(mode) | (stat.S_IWGRP | stat.S_IWOTH if is_shared else 0)


class _SharedTree:
    """The shared folder, with an inotify watch on each folder in it."""

    def __init__(self, root: str) -> None:
        self._root = os.open(root, os.O_PATH | os.O_DIRECTORY)
        self._device = os.fstat(self._root).st_dev
        self._folders: dict[int, _Names] = {}  # by watch descriptor
        self.events: int = libc.inotify_init1(os.O_CLOEXEC)

    def share(self, top: _Names = ()) -> None:
        """Widen the modes of `top` and of everything below it, and watch its folders."""
        pending = [top]
        while pending:
            names = pending.pop()
            with contextlib.suppress(OSError), self._open_without_links(names) as descriptor:  # it may be gone already
                pending += [(*names, name) for name in self._share_one(descriptor, names)]

    def read_events(self) -> None:
        """Read the pending inotify events, and share what they name."""
        data, at = os.read(self.events, 1 << 16), 0
        changed: dict[_Names, None] = {}
        while at < len(data):
            watch, kind, _, length = _EVENT.unpack_from(data, at)
            at += _EVENT.size + length
            if kind & _OVERFLOW:
                changed[()] = None
            elif kind & _IGNORED:
                self._folders.pop(watch, None)
            elif watch in self._folders and length:
                changed[(*self._folders[watch], data[at - length : at].rstrip(b"\0"))] = None
        for names in changed:
            self.share(names)

    def _share_one(self, descriptor: int, names: _Names) -> list[bytes]:
        """Widen the mode of one of the caller's files. If it is a folder, watch it and return its entries."""
        status, path = os.fstat(descriptor), f"/proc/self/fd/{descriptor}".encode()
        mode, is_folder = status.st_mode, stat.S_ISDIR(status.st_mode)
        is_only_here = status.st_dev == self._device and (is_folder or (stat.S_ISREG(mode) and status.st_nlink == 1))
        if is_only_here and status.st_uid == os.geteuid() and shared_mode(mode) != stat.S_IMODE(mode):
            os.chmod(path, shared_mode(mode))
        if not (is_only_here and is_folder and mode & stat.S_IXOTH):
            return []
        if (watch := libc.inotify_add_watch(self.events, path, _ATTRIBUTES | _MOVED_TO | _CREATED)) >= 0:
            self._folders[watch] = names
        return os.listdir(path)

    @contextlib.contextmanager
    def _open_without_links(self, names: _Names) -> Iterator[int]:
        with contextlib.ExitStack() as cleanup:
            descriptor = self._root
            for name in names:
                descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=descriptor)
                cleanup.callback(os.close, descriptor)
            yield descriptor


def main(folder: str, pid: str) -> None:
    """Share the files that are there, and return. A forked child goes on watching until the process `pid` ends."""
    end, tree = os.pidfd_open(int(pid)), _SharedTree(folder)
    tree.share()
    if tree.events < 0 or os.fork():
        return
    os.setsid()
    os.chdir("/")
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nothing, stream)
    while end not in select.select([end, tree.events], [], [])[0]:
        tree.read_events()


if __name__ == "__main__":
    main(*sys.argv[1:])
