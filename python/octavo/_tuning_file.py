"""The tuner's file: one table of entries for each pair of a GPU model and a build.

Users keep these files, so the outer object and each table's "gpu", "sms" and "build" never change
their meaning. Entries are read only by the build that wrote them; other tables pass through a save
as they are.
"""

from __future__ import annotations

import json
import os
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

FORMAT, VERSION = "octavo-tuning", 1

_TYPES = ("float16", "bfloat16", "float8_e4m3fn")
# In the order of gemm/tuning.h, after the GPU. A choice's code is its index; None marks a size.
_FIELDS: dict[str, Sequence[object] | None] = {
    "form": ("batch", "groups"),
    "operands": _TYPES,
    "output": _TYPES,
    "scales": ("none", "tensor", "block"),
    "gated": (False, True),
    "groups": None,
    "rows": None,
    "n": None,
    "k": None,
}
_BUCKETS = ("groups", "rows")

# The codes of a key without its GPU, then the variant: an index, or -1 for the default.
Entry = tuple[int, ...]
Table = dict[str, Any]


class Owner(NamedTuple):
    """Whom a table is for."""

    gpu: str
    sms: int
    build: str

    def __str__(self) -> str:
        # Quoted and escaped, so that a stray or look-alike character shows.
        return f"{self.gpu!a} ({self.sms} SMs), build {self.build!a}"


class DamagedFile(ValueError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"tuning file {path}: {cause}; delete the file to tune afresh")


class NewerFile(Exception):
    """Its format is of a later Octavo."""


def owner_of(table: Table) -> Owner:
    return Owner(*(table[name] for name in Owner._fields))


def read(path: Path) -> list[Table]:
    """The tables, checked as far as every build can."""
    data = path.read_bytes()
    if not data.strip():
        raise DamagedFile(path, "it is empty")
    try:
        # Given bytes, json finds the encoding and skips a BOM.
        top = json.loads(data, parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise DamagedFile(path, f"it is not valid JSON ({error})") from None
    _expect(path, "the file", top, dict)
    if top.get("format") != FORMAT:
        raise DamagedFile(path, f'"format" must be "{FORMAT}", got {_shown(top, "format")}')
    version = _member(path, "", top, "version", int)
    if version > VERSION:
        raise NewerFile(
            f"tuning file {path} has version {version}, and this Octavo reads {VERSION}"
        )
    if version < 1:
        raise DamagedFile(path, f"version must be at least 1, got {version}")
    tables: list[Table] = _member(path, "", top, "tables", list)
    for index, table in enumerate(tables):
        _expect(path, f"tables[{index}]", table, dict)
        for name, kind in (("gpu", str), ("sms", int), ("build", str), ("entries", list)):
            _member(path, f"tables[{index}].", table, name, kind)
    return tables


def decode(path: Path, index: int, table: Table, variants: Sequence[str]) -> list[Entry]:
    """The entries of tables[index], which this build wrote."""
    entries = []
    for number, entry in enumerate(table["entries"]):
        where = f"tables[{index}].entries[{number}]"
        _expect(path, where, entry, dict)
        codes = []
        for name, choices in {**_FIELDS, "variant": ("default", *variants)}.items():
            value = _member(path, f"{where}.", entry, name, type(choices[0]) if choices else int)
            if choices:
                right, wanted = value in choices, f"one of {', '.join(map(str, choices))}"
            elif name in _BUCKETS:
                right, wanted = 0 < value < 2**31 and value.bit_count() == 1, "a power of two"
            else:
                right, wanted = 0 < value < 2**31, "from 1 to 2^31 - 1"
            if not right:
                found = _shown(entry, name)
                raise DamagedFile(path, f"{where}.{name} must be {wanted}, got {found}")
            codes.append(choices.index(value) if choices else value)
        entries.append((*codes[:-1], codes[-1] - 1))
    return entries


def encode(owner: Owner, entries: Sequence[Entry], variants: Sequence[str]) -> Table:
    def spelled(entry: Entry) -> dict[str, object]:
        fields = zip(_FIELDS.items(), entry[:-1], strict=True)
        key = {name: choices[code] if choices else code for (name, choices), code in fields}
        return {**key, "variant": ("default", *variants)[entry[-1] + 1]}

    return {**owner._asdict(), "entries": [spelled(entry) for entry in sorted(entries)]}


def write(path: Path, tables: Sequence[Table]) -> None:
    """Whatever happens, a reader finds the whole old file or the whole new one."""
    text = json.dumps({"format": FORMAT, "version": VERSION, "tables": tables}, indent=1) + "\n"
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "a boolean"}


def _number(text: str) -> float:
    """JSON has one type of number, so a tool may write 64 back as 64.0."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _shown(holder: dict[str, Any], name: str) -> str:
    return json.dumps(holder[name])[:60] if name in holder else "nothing"


def _expect(path: Path, where: str, value: object, kind: type) -> None:
    if type(value) is not kind:
        raise DamagedFile(path, f"{where} must be {_KINDS[kind]}, got {json.dumps(value)[:60]}")


def _member(path: Path, prefix: str, holder: dict[str, Any], name: str, kind: type) -> Any:
    if name not in holder:
        raise DamagedFile(path, f"{prefix}{name} is missing")
    _expect(path, prefix + name, holder[name], kind)
    return holder[name]
