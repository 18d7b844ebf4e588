"""Compiled files that are kept beside the store. One that is not whole is never used."""

import gzip
import hashlib
import os
import shutil
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from .files import replacing

_PACKAGE = Path(__file__).parents[1]


def cache_folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root) / "tvm-graph-tuner"


@cache
def source_digest() -> str:
    """A digest of the whole package, since a change anywhere in it may reach compiled code."""
    digest = hashlib.sha256()
    for source in sorted([*_PACKAGE.rglob("*.py"), *_PACKAGE.glob("runtime/*.[ch]")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def kept_files(kind: str) -> list[Path]:
    return list((cache_folder() / kind).glob("[!.]*"))


def keep(kind: str, name: str, path: Path) -> None:
    """Where the cache cannot be written, the file is just compiled again next time."""
    with (
        suppress(OSError),
        replacing(_place(kind, name)) as scratch,
        open(path, "rb") as source,
        gzip.open(scratch, "wb", compresslevel=0) as kept,  # for its checksum
    ):
        shutil.copyfileobj(source, kept)


def fetch(kind: str, name: str, path: Path) -> bool:
    """Copy a kept file to `path`, if there is one and it is whole."""
    place = _place(kind, name)
    try:
        with gzip.open(place) as kept, open(path, "wb") as copy:
            shutil.copyfileobj(kept, copy)
            is_whole = copy.tell() > 0
    except (OSError, EOFError, zlib.error):
        path.unlink(missing_ok=True)
        return False
    with suppress(OSError):
        place.touch()
    return is_whole


def prune(kind: str, most: int) -> None:
    """Delete all but the `most` that were used last."""
    with suppress(OSError):
        for old in sorted(kept_files(kind), key=os.path.getmtime)[:-most]:
            old.unlink()


def _place(kind: str, name: str) -> Path:
    return cache_folder() / kind / f"{name}.gz"
