"""Replaces a set of files in a directory atomically, and changes nothing else in it.

A directory cannot be renamed over another that is in use, is a mount point or lies on NFS, and it may hold a user's own
files. So each file first becomes a symbolic link, through one link named `shown`, to its old content. One rename then
switches `shown` from the old files to the new, and the links become regular files again. Whenever the process dies, all
names give the old content or all give the new, and the next `lock_directory` recovers.
"""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock
from tenacity import retry, retry_if_exception_type, stop_after_attempt

_STAGING_NAME = ".joulery-writing"
_NO_LINK_ERRNOS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)  # as on exFAT and some network shares


class Transaction:
    """One replacement of files in a directory: call `write_file` for each, then `commit`."""

    def __init__(self, directory: Path, work_directory: Path) -> None:
        self._directory, self._work_directory = directory, work_directory
        self.new_directory, self._old_directory = work_directory / "new", work_directory / "old"
        self._current_link = work_directory / "shown"
        self._pending_link = work_directory / "next"  # exists until the commit takes effect

    def write_file(self, name: str, content: bytes) -> None:
        """Stage `content` under the relative path `name`."""
        with _create_parents(self.new_directory / name).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # some file systems report a full disk only here

    def keep_file_as(self, name: str, new_name: str) -> None:
        """Stage the existing file `name` under `new_name`."""
        _link_or_copy(self._directory / name, self.new_directory / new_name)

    def commit(self, old_names: Iterable[str]) -> None:
        """Replace the files `old_names` with the staged ones."""
        if self._directory not in self._work_directory.parents:
            self.new_directory.rename(self._directory)
            return
        for old_name in old_names:
            _link_or_copy(self._directory / old_name, self._old_directory / old_name)
        links = (self._pending_link, self.new_directory), (self._current_link, self._old_directory)
        has_symlinks = all(_try_symlink(link, target) for link, target in links)
        if not has_symlinks:  # the files are then absent for a moment, but `recover` can still restore either set
            self._pending_link.touch()
            self._current_link.touch()
        for name in self._list_names():
            path = _create_parents(self._directory / name)
            if has_symlinks:
                (link := self._work_directory / "link").symlink_to(
                    os.path.relpath(self._current_link / name, path.parent)
                )
                link.replace(path)
            else:
                path.unlink(missing_ok=True)
        self._pending_link.replace(self._current_link)

    def recover(self) -> None:
        """Turn the set that is in effect into regular files again. This may be interrupted and repeated."""
        if os.path.lexists(self._current_link):
            source_directory = self._old_directory if os.path.lexists(self._pending_link) else self.new_directory
            for name in reversed(self._list_names()):
                self._restore_file(source_directory / name, name)
            self._current_link.unlink()
        with suppress(FileNotFoundError):
            shutil.rmtree(self._work_directory)

    def _restore_file(self, source: Path, name: Path) -> None:
        path = self._directory / name
        if os.path.lexists(path) and not (path.is_symlink() and _STAGING_NAME in path.readlink().parts):
            return  # it has been restored, or a user has overwritten the link
        if source.exists():
            source.replace(_create_parents(path))
            return
        path.unlink(missing_ok=True)
        with suppress(OSError):
            for parent in name.parents[:-1]:
                (self._directory / parent).rmdir()

    def _list_names(self) -> list[Path]:
        roots = [root for root in (self._old_directory, self.new_directory) if root.resolve() == root]
        return sorted({path.relative_to(root) for root in roots for path in root.rglob("*") if path.is_file()})


@contextmanager
def lock_directory(directory: Path) -> Iterator[Transaction]:
    """Wait until no other process writes `directory`. One that does not exist yet is staged in its parent."""
    directory = Path(os.path.realpath(directory))
    if not directory.exists():
        with _open_transaction(directory, directory.with_name(f"{_STAGING_NAME}-{directory.name[:50]}")) as transaction:
            if not directory.exists():
                yield transaction
                return
    with _open_transaction(directory, directory / _STAGING_NAME) as transaction:
        yield transaction


@contextmanager
def _open_transaction(directory: Path, staging_directory: Path) -> Iterator[Transaction]:
    transaction, lock_path = Transaction(directory, staging_directory / "work"), staging_directory / "lock"
    if staging_directory.is_symlink():  # recovery must not reach into another directory
        staging_directory.unlink()
    try:
        with _acquire_lock(lock_path):
            try:
                transaction.recover()
                yield transaction
            finally:
                transaction.recover()
                lock_path.unlink()  # filelock makes a waiting process start again with a new file
    finally:
        with suppress(OSError):  # another process uses it by now
            staging_directory.rmdir()


# The previous holder may remove the staging directory while this process creates the lock file.
@retry(retry=retry_if_exception_type((FileNotFoundError, FileExistsError)), stop=stop_after_attempt(100), reraise=True)
def _acquire_lock(path: Path) -> AcquireReturnProxy:
    return FileLock(path).acquire()


def _try_symlink(link: Path, target: Path) -> bool:
    """Return False if the file system has no symbolic links."""
    try:
        link.symlink_to(target.name)
    except OSError as error:
        if error.errno in _NO_LINK_ERRNOS:
            return False
        raise
    return True


def _link_or_copy(source: Path, target: Path) -> None:
    """A hard link takes no space, but not every file system has them."""
    try:
        _create_parents(target).hardlink_to(source)
    except OSError as error:
        if error.errno not in _NO_LINK_ERRNOS:
            raise
        shutil.copyfile(source, target)


def _create_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
