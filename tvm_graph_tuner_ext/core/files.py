"""Atomic writes and versioned JSON documents."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import TunerError

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path, with the same suffix, that replaces `path` if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield scratch
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_document(path: PathLike, kind: str, version: int, body: dict[str, Any]) -> None:
    document = {"format": f"tvm-graph-tuner/{kind}", "version": version, **body}
    write_text(path, json.dumps(document, indent=1, allow_nan=False) + "\n")


def read_document(path: PathLike, kind: str, newest: int) -> dict[str, Any]:
    """Read what `write_document` wrote, refusing other kinds and versions past `newest`."""
    try:
        document = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise TunerError(f"cannot read the {kind} {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise TunerError(f"{path} is corrupt ({error}); make the {kind} again") from error
    if not isinstance(document, dict) or document.get("format") != f"tvm-graph-tuner/{kind}":
        raise TunerError(f"{path} is not a {kind} written by tvm-graph-tuner")
    version = document.get("version")
    if not isinstance(version, int) or version < 1:
        raise TunerError(f"{path} is corrupt (no format version); make the {kind} again")
    if version > newest:
        raise TunerError(
            f"{path} has {kind} format version {version}, and this release reads up to "
            f"{newest}; upgrade tvm-graph-tuner-ext"
        )
    return document
