"""Files and folders that appear whole or not at all, and the versioned JSON that we store in them."""

import errno
import hashlib
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from io import FileIO
from pathlib import Path
from typing import TypeVar

import msgspec

from aeroedge.core.errors import AeroEdgeError, InputError

T = TypeVar("T")
_WORK = "work"  # within a scratch folder
_OLD = "old"  # within that: the folder that is being replaced


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}. Choose a place that you can write to.") from error


def make_parent(target: Path) -> None:
    with _writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)


def _scratch_path(target: Path) -> Path:
    name_hash = hashlib.sha256(os.fsencode(target.name)).hexdigest()
    return target.with_name(f".aeroedge-{name_hash[:12]}")


def recover_folder(target: Path) -> None:
    """Put back a folder whose writer was killed between the two renames of `whole_folder`."""
    if target.exists():
        return
    target = target.resolve()
    if (_scratch_path(target) / _WORK / _OLD).is_dir():
        with _scratch_beside(target):
            pass  # taking the scratch folder clears it


@contextmanager
def _scratch_beside(target: Path) -> Iterator[Path]:
    """A hidden folder on the target's file system, so that renaming out of it is atomic.

    Its name follows from the target's, so a second writer finds it locked, and what a killed one left is cleared.
    """
    import filelock  # slow to load, and a detector writes nothing

    scratch = _scratch_path(target)
    work = scratch / _WORK
    with _writing(target):
        scratch.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(scratch / "lock").acquire(blocking=False)
        except filelock.Timeout as error:
            raise InputError(f"Another job is writing {target}. Wait for it, or choose another name.") from error

    def clear() -> None:
        if (work / _OLD).is_dir() and not target.exists():  # stopped between the two renames of `whole_folder`
            (work / _OLD).rename(target)
        shutil.rmtree(work, ignore_errors=True)

    with lock:
        try:
            clear()
            work.mkdir()
            yield work
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise InputError(f"Cannot write {target}: {error.strerror}. Make room, or choose another disk.") from error
        finally:
            clear()
            shutil.rmtree(scratch, ignore_errors=True)


def append_whole(file: FileIO, data: bytes) -> None:
    """If the disk fills up half way, the part that fitted is taken back."""
    start = file.tell()
    rest = memoryview(data)
    try:
        while rest:
            written = file.write(rest)
            rest = rest[written:]
    except OSError:
        file.seek(start)
        file.truncate()
        raise


def sync_folder(folder: Path) -> None:
    """Until this is done, a power cut can lose a new file's name, and the file with it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def whole_file(target: Path) -> Iterator[Path]:
    """Yield a path to write; it becomes `target` only if the block succeeds."""
    if target.exists() and not target.is_file():
        raise InputError(f"{target} is a folder or a device, and a file is needed. Give a file name.")
    target = target.resolve()
    with _scratch_beside(target) as scratch:
        draft = scratch / target.name
        yield draft
        _flush(draft)
        draft.replace(target)


@contextmanager
def whole_folder(target: Path, owned: Collection[str]) -> Iterator[Path]:
    """Yield a folder to fill; it replaces `target` only if the block succeeds.

    `owned` holds paths within the folder. The old folder's other entries are the user's, and carry over.
    """
    target = target.resolve()
    with _scratch_beside(target) as scratch:
        draft = scratch / "new"
        draft.mkdir()
        yield draft
        written = [path for path in draft.rglob("*") if path.is_file()]
        for path in written:
            _flush(path)
        replaced = {target / name for name in owned} | {target / path.relative_to(draft) for path in written}

        def replaced_among(folder: str, names: list[str]) -> list[str]:
            return [name for name in names if Path(folder, name) in replaced]

        if target.exists():
            shutil.copytree(target, draft, symlinks=True, dirs_exist_ok=True, ignore=replaced_among)
            target.rename(scratch / _OLD)
        draft.rename(target)
        sync_folder(target.parent)  # before the old folder is deleted


@contextmanager
def reserved(target: Path) -> Iterator[None]:
    """Refuse other jobs that would write `target`, for one that puts it in place by itself."""
    with _scratch_beside(target.resolve()):
        yield


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def as_utf8(text: str) -> str:
    """For text that holds a file's name, which need not be UTF-8."""
    return text.encode(errors="replace").decode()


def to_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"


def in_any_case(path: Path) -> Path:
    """The file that Windows and macOS would find, since they ignore letter case. If there is none, `path` itself."""
    if path.exists():
        return path
    parent = in_any_case(path.parent)
    if not parent.is_dir():
        return path
    entries = _entries_by_folded_name(parent, parent.stat().st_mtime_ns)
    return entries.get(path.name.casefold(), path)


@lru_cache(maxsize=16)
def _entries_by_folded_name(folder: Path, _changed_ns: int) -> dict[str, Path]:
    """Cached, since a list may name every image of a large folder in the wrong case. A change of time renews it."""
    return {path.name.casefold(): path for path in folder.iterdir()}


def read_toml(path: str | Path, kind: type[T], title: str) -> T:
    """A file that users write. Letter case does not matter, keys may have hyphens, and numbers may be in quotes."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        written = msgspec.toml.decode(text.lower())
        fields = {key.replace("-", "_"): value for key, value in written.items()}
        return msgspec.convert(fields, kind, strict=False)
    except (OSError, UnicodeError, msgspec.DecodeError, InputError) as error:
        keys = ", ".join(field.name for field in msgspec.structs.fields(kind))  # type: ignore[arg-type]
        raise InputError(
            f"Cannot read the {title} {path}: {str(error).rstrip('.')}. It is TOML in UTF-8, and may set {keys}."
        ) from None  # the cause would quote the path, which may be a camera's address


class _Versioned(msgspec.Struct):
    format_version: int


def read_versioned(path: Path, kind: type[T], version: int, error: type[AeroEdgeError], remedy: str) -> T:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as cause:
        raise error(f"Cannot read {path}: {cause}. {remedy}") from cause
    return decode_versioned(text, path, kind, version, error, remedy)


def decode_versioned(text: str, path: Path, kind: type[T], version: int, error: type[AeroEdgeError], remedy: str) -> T:
    """One of our JSON formats. Older versions lack only fields that have defaults; a newer may differ anywhere."""
    try:
        found = msgspec.json.decode(text, type=_Versioned).format_version
        if 1 <= found <= version:
            return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, InputError) as cause:
        raise error(f"Cannot read {path}: {cause}. {remedy}") from cause
    raise error(f"{path} has format version {found}; this aeroedge reads up to version {version}. Upgrade aeroedge.")
