"""Writes the public interfaces to tests/api/*.txt, with which a test compares them.

Run it after a deliberate change. In the diff, a name, argument or default that is gone or has moved
breaks programs written against an earlier release.
"""

from __future__ import annotations

import argparse
import dataclasses
import enum
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import octavo
from flashinfer import __main__ as flashinfer_command
from octavo._bench.runner import Result
from octavo._cli import build_parser
from octavo._info import info
from public_names import definitions, members, modules, parameters

ROOT = Path(__file__).parents[1]
_SOURCES = (".h", ".cc", ".cu", ".py")


def _describe(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, enum.EnumMeta):
        items: dict[str, enum.Enum] = dict(value.__members__)
        yield from (f"{name}.{key} = {item.value!r}" for key, item in items.items())
    elif callable(value):
        yield f"{name}({', '.join(parameters(value))})"
        if inspect.isclass(value):
            for key, member in sorted(members(value).items()):
                yield from _describe(f"{name}.{key}", member)
    else:
        yield name


def _package(package: str) -> Iterator[str]:
    first_names: dict[int, str] = {}
    # Inner modules come first, so that a top-level alias points to the module that defines it.
    for module in sorted(modules(package), key=lambda module: -module.__name__.count(".")):
        for key, value in definitions(module).items():
            name = f"{module.__name__}.{key}"
            first = first_names.setdefault(id(value), name)
            yield from _describe(name, value) if first == name else [f"{name} = {first}"]


def _command(parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield from _command(inner)
        elif action.dest != "help":
            name = " ".join(action.option_strings) or action.dest
            yield f"{parser.prog} {name} = {action.default or None}"


def _variables() -> list[str]:
    folders = ("src", "python", "compat")
    sources = [path for f in folders for path in (ROOT / f).rglob("*") if path.suffix in _SOURCES]
    quoted = re.compile(r'"((?:OCTAVO|FLASHINFER)_\w+)"')
    names = {name for path in sources for name in quoted.findall(path.read_text())}
    return [f"variable {name}" for name in sorted(names)]


def _headers() -> Iterator[str]:
    """Their code, without comments and private members."""
    for header in sorted((ROOT / "include/octavo").glob("*.h")):
        yield f"== {header.name}"
        code = re.sub(r"//.*|#pragma.*|#include <.*", "", header.read_text())
        code = re.sub(r"^ private:.*?(?=^};)", "", code, flags=re.DOTALL | re.MULTILINE)
        yield from (line.rstrip() for line in code.splitlines() if line.strip())


def _octavo() -> Iterator[str]:
    yield from _package("octavo")
    yield from (f"feature {n}" for n in sorted(octavo.features()) if not n.startswith("cuda"))
    yield from _command(build_parser())
    yield from (f"octavo info --json has {key}" for key in info())
    yield from (f"octavo bench --json rows have {f.name}" for f in dataclasses.fields(Result))
    yield from _variables()


def _flashinfer() -> Iterator[str]:
    yield from _package("flashinfer")
    yield from _command(flashinfer_command.build_parser())


INTERFACES = {"octavo": _octavo, "flashinfer": _flashinfer, "cpp": _headers}


def record_of(interface: str) -> Path:
    return ROOT / f"tests/api/{interface}.txt"


if __name__ == "__main__":
    for interface, lines in INTERFACES.items():
        record_of(interface).write_text("\n".join([*lines(), ""]))
