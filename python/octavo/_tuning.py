"""The tuner, which picks among the prebuilt Hopper variants of a product by timing them."""

from __future__ import annotations

import contextlib
import os
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

from . import _tuning_file as file
from ._info import _build, gpu_facts
from ._native import lib
from ._tuning_file import Entry, Owner


@contextlib.contextmanager
def autotune(path: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Tune the products and MoE layers that this thread runs, for their size and all smaller ones.

    A call whose size is not in the table yet waits for the GPU and times each variant. Other
    threads, and calls under graph capture, only read the table.

    Args:
        path: Loaded at the start if it exists, and saved at the end unless nothing is new.
    """
    loaded = path is not None and os.path.exists(path) and load_tuning(path)
    room = lib.tuning_room()
    with switched(on=True):
        yield
    if lib.tuning_room() == 0:
        _warn("the tuning table is full, so further sizes keep their defaults")
    if path is not None and (not loaded or lib.tuning_room() != room):
        save_tuning(path)


def load_tuning(path: str | os.PathLike[str]) -> bool:
    """Add a file's results to the table. Returns False, with a warning, if it is for others.

    A damaged file raises ValueError, and leaves the table as it was.
    """
    try:
        tables = file.read(Path(path))
    except file.NewerFile as newer:
        _warn(f"{newer}; it is ignored")
        return False
    here = owners()
    found = [
        (owner, file.decode(Path(path), index, table, variants()))
        for index, table in enumerate(tables)
        if (owner := file.owner_of(table)) in here
    ]
    if tables and not found:
        theirs = " and ".join(str(file.owner_of(table)) for table in tables)
        ours = " and ".join(map(str, here)) or "no GPU"
        _warn(f"tuning file {path} is ignored: it is for {theirs}, but here is {ours}")
        return False
    for owner, entries in found:
        add(owner, entries)
    return True


def save_tuning(path: str | os.PathLike[str]) -> None:
    """Write the table to a file, atomically. Its tables for other GPUs and builds stay."""
    try:
        tables = file.read(Path(path))
    except (FileNotFoundError, file.DamagedFile):
        tables = []
    except file.NewerFile as newer:
        _warn(f"{newer}; it is left as it is")
        return
    ours = results()
    tables = [table for table in tables if file.owner_of(table) not in ours]
    tables += [file.encode(owner, entries, variants()) for owner, entries in ours.items()]
    file.write(Path(path), tables)


def clear_tuning() -> None:
    """Go back to the defaults. Captured graphs keep the variants that they have."""
    lib.tuning_clear()


@contextlib.contextmanager
def switched(*, on: bool) -> Iterator[None]:
    before = lib.tuning_turn_on(on)
    try:
        yield
    finally:
        lib.tuning_turn_on(before)


def is_on() -> bool:
    return bool(lib.tuning_is_on())


def variants() -> list[str]:
    return str(lib.tuning_variants()).split()


def build_name() -> str:
    facts, kernels = _build(), zlib.crc32(" ".join(variants()).encode())
    return f"{facts['version']} cuda-{facts['cuda'] or 'none'} variants-{kernels:08x}"


def owners() -> dict[Owner, int]:
    """Each model of GPU on this machine, and the first of its kind."""
    found: dict[Owner, int] = {}
    for index, (name, _, sms) in enumerate(gpu_facts()):
        found.setdefault(Owner(name, sms, build_name()), index)
    return found


def results() -> dict[Owner, list[Entry]]:
    rows = [tuple(map(int, line.split())) for line in str(lib.tuning_entries()).splitlines()]
    return {owner: [row[1:] for row in rows if row[0] == gpu] for owner, gpu in owners().items()}


def add(owner: Owner, entries: list[Entry]) -> None:
    gpu = owners()[owner]
    if dropped := sum(not lib.tuning_set(gpu, *entry) for entry in entries):
        _warn(f"the tuning table is full, so {dropped} entries are left out")


def _warn(message: str) -> None:
    warnings.warn(f"octavo: {message}", RuntimeWarning, stacklevel=3)
