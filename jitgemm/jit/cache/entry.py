"""The file that holds one kernel. docs/cache.md gives the format."""

import hashlib
import json
import struct
from typing import Any, NamedTuple

FORMAT_VERSION = 1
MAX_BYTES = 64 << 20

_MAX_HEADER_BYTES = 1 << 20
_MAGIC = b"JITGEMM\0"
_PREFIX = struct.Struct("<8sII32s")  # magic, format version, header length, SHA-256 of all that follows


class DamagedEntry(Exception):
    pass


class NewerFormat(DamagedEntry):
    """This release cannot use the file, but a later one can."""


class Entry(NamedTuple):
    key: str
    nvrtc: str  # major.minor
    about: dict[str, Any]  # describes the kernel; loading depends only on its symbols, if it has any
    cubin: bytes


def encode(entry: Entry) -> bytes:
    header = json.dumps({"key": entry.key, "nvrtc": entry.nvrtc, "about": entry.about}, sort_keys=True).encode()
    body = header + entry.cubin
    return _PREFIX.pack(_MAGIC, FORMAT_VERSION, len(header), hashlib.sha256(body).digest()) + body


def decode(data: bytes) -> Entry:
    if len(data) < _PREFIX.size or not data.startswith(_MAGIC):
        raise DamagedEntry("it is not a jitgemm entry")
    _, version, header_length, checksum = _PREFIX.unpack_from(data)
    if version != FORMAT_VERSION:
        raise DamagedEntry(f"its format is {version}, not {FORMAT_VERSION}")
    if header_length > _MAX_HEADER_BYTES:
        raise DamagedEntry("its header is too long")
    body = data[_PREFIX.size :]
    if hashlib.sha256(body).digest() != checksum:
        raise DamagedEntry("its checksum is wrong")
    try:
        header = json.loads(body[:header_length])
        entry = Entry(header["key"], header["nvrtc"], header["about"], body[header_length:])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DamagedEntry("its header cannot be read") from error
    if not (isinstance(entry.key, str) and isinstance(entry.nvrtc, str) and isinstance(entry.about, dict)):
        raise DamagedEntry("its header cannot be read")
    return entry
