"""Atomic writes, and versioned JSON documents and lines."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from .errors import TunerError, one_line, warn

PathLike = str | os.PathLike[str]
T = TypeVar("T")

# What decoding raises for data of the wrong form. TunerError is a ValueError.
MALFORMED = (msgspec.DecodeError, ValueError, RecursionError)
_STRING_OR_NAN = re.compile(rb'("(?:\\.|[^"\\\n])*")|-?Infinity|NaN')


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
    try:
        with replacing(path) as scratch:
            scratch.write_text(text, encoding="utf-8")
    except OSError as error:
        raise TunerError(f"cannot write {path}: {error.strerror}; choose another path") from error


def file_digest(path: PathLike) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def write_document(path: PathLike, kind: str, version: int, body: Any) -> None:
    """`body` is a dict, or a dataclass or Struct, of anything that msgspec encodes."""
    document = {"format": f"tvm-graph-tuner/{kind}", "version": version}
    # Unlike msgspec, json refuses an infinite number, where null would be written in its place.
    fields = body if isinstance(body, dict) else msgspec.to_builtins(body)
    text = json.dumps(document | fields, indent=1, allow_nan=False, default=msgspec.to_builtins)
    write_text(path, text + "\n")


class _Head(msgspec.Struct):
    format: Any = None
    version: Any = None


def read_document(path: PathLike, kind: str, newest: int) -> dict[str, Any]:
    """Read what `write_document` wrote, refusing other kinds and versions past `newest`."""
    data = _document_bytes(path, kind)
    with _decoding(path, kind):
        document = json.loads(data)  # which, unlike msgspec, takes half a surrogate pair
    return checked_document(document, path, kind, newest)


def checked_document(document: Any, path: PathLike, kind: str, newest: int) -> dict[str, Any]:
    """`read_document`, for JSON that is already parsed."""
    head = document if isinstance(document, dict) else {}
    check_format(path, kind, newest, head.get("format"), head.get("version"))
    return head


def read_typed(path: PathLike, kind: str, newest: int, form: type[T]) -> T:
    """`read_document`, as a dataclass or Struct. A field of the wrong type is refused by name."""
    document = read_document(path, kind, newest)
    with _decoding(path, kind):
        return msgspec.convert(document, form)


def read_rows(path: PathLike, kind: str, newest: int, form: type[T]) -> tuple[T, bytes]:
    """`read_typed` for a form with `msgspec.Raw` rows, with the bytes in which to find them."""
    data = _document_bytes(path, kind)
    head = _Head()
    with _decoding(path, kind), suppress(msgspec.ValidationError):
        head = msgspec.json.decode(data, type=_Head)
    check_format(path, kind, newest, head.format, head.version)
    with _decoding(path, kind):
        return msgspec.json.decode(data, type=form), data


@contextmanager
def _decoding(path: PathLike, kind: str) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise corrupt(path, kind, error) from error


def check_format(path: PathLike, kind: str, newest: int, name: Any, version: Any) -> None:
    if name != f"tvm-graph-tuner/{kind}":
        raise TunerError(f"{path} is not a {kind} written by tvm-graph-tuner")
    if type(version) is not int or version < 1:
        raise TunerError(f"{path} is corrupt (no format version); make the {kind} again")
    if version > newest:
        raise TunerError(
            f"{path} has {kind} format version {version}, and this release reads up to "
            f"{newest}; upgrade tvm-graph-tuner-ext"
        )


def corrupt(path: PathLike, kind: str, error: BaseException) -> TunerError:
    return TunerError(f"{path} is corrupt ({one_line(error)}); make the {kind} again")


def json_bytes(path: PathLike) -> bytes:
    """A file of JSON as UTF-8, with null for the NaN and Infinity that Python scripts write."""
    data = Path(path).read_bytes()
    if (encoding := json.detect_encoding(data)) != "utf-8":
        data = data.decode(encoding, errors="replace").encode()
    if b"NaN" in data or b"Infinity" in data:
        return _STRING_OR_NAN.sub(lambda match: match[1] or b"null", data)
    return data


def _document_bytes(path: PathLike, kind: str) -> bytes:
    try:
        return json_bytes(path)
    except OSError as error:
        raise TunerError(f"cannot read the {kind} {path}: {error.strerror}") from error


def json_lines(path: PathLike) -> list[tuple[int, bytes]]:
    """The lines that are not blank, with their numbers, less a last one that a kill cut short."""
    lines = json_bytes(path).splitlines(keepends=True)
    if lines and not lines[-1].endswith((b"\n", b"\r")) and not is_json(lines[-1]):
        lines.pop()
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def is_json(data: bytes) -> bool:
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except MALFORMED:
        return False
    return True


def warn_of_skipped(path: PathLike, faults: list[tuple[int, BaseException]]) -> None:
    """One warning for all of a file's bad lines, given by number."""
    if faults:
        number, error = min(faults, key=lambda fault: fault[0])
        more = f", like {len(faults) - 1} more" if faults[1:] else ""
        warn(f"{path}, line {number}: skipped{more} ({one_line(error)}); correct or delete it")
