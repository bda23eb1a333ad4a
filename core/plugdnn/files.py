"""Writing a file whole or not at all."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once the block has ended without an error.

    The earlier file's mode and owner stay, and so does a symbolic link to it. A read-only file is
    refused. A pipe, a device or an open descriptor such as /dev/stdout is simply written to.
    """
    try:
        with _open(Path(path)) as file:
            yield file
    except OSError as error:
        if error.errno and error.filename is None:  # A failed write does not name its file.
            error.filename = os.fspath(path)
        raise


@contextmanager
def _open(path: Path) -> Iterator[BinaryIO]:
    try:
        earlier = path.stat()
    except FileNotFoundError:
        earlier = None
    if earlier and (descriptor := _descriptor(path)) is not None:
        with open(os.dup(descriptor), "wb") as file:
            yield file
    elif earlier and not stat.S_ISREG(earlier.st_mode):
        with open(path, "wb") as file:
            yield file
    elif earlier and not (earlier.st_mode & 0o222 and os.access(path, os.W_OK)):
        # A rename would succeed, since it asks only the folder.
        raise PermissionError(errno.EACCES, "The file is read-only; choose another name")
    else:
        with _draft(path.resolve(), earlier) as file:
            yield file


def _descriptor(path: Path) -> int | None:
    """Which of this process's descriptors a path such as /dev/stdout or /dev/fd/3 stands for."""
    while path.is_symlink():
        if path.parent.resolve() == Path("/proc/self/fd").resolve():
            return int(path.name)
        path = path.parent / path.readlink()
    return None


@contextmanager
def _draft(target: Path, earlier: os.stat_result | None) -> Iterator[BinaryIO]:
    """It lies beside its target, because only a rename within one file system is atomic."""
    draft = target.with_name(f".plugdnn-{os.urandom(8).hex()}.tmp")
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        descriptor = os.open(draft, flags, 0o600 if earlier else 0o666)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target.parent)) from None
    try:
        with open(descriptor, "wb") as file:
            if earlier:
                _copy_permissions(earlier, descriptor)
            yield file
            file.flush()
            os.fsync(descriptor)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_permissions(earlier: os.stat_result, descriptor: int) -> None:
    """As far as allowed: only root may give a file away, and some file systems have no modes."""
    for owner, group in (-1, earlier.st_gid), (earlier.st_uid, -1):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(earlier.st_mode))
