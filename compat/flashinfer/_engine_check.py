"""Holds an engine's uses of FlashInfer against this package's names and signatures."""

from __future__ import annotations

import ast
import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ._engine_source import Source, last_name, read_sources

_ABSENT = object()
_WRAPPER_METHODS = ("plan", "begin_forward", "run", "forward", "forward_return_lse")
_Places = defaultdict[str, list[str]]


@dataclass
class Report:
    """Each table maps a name or a message to the places in the engine that it concerns."""

    bound: int = 0
    unbound: _Places = field(default_factory=lambda: defaultdict(list))
    required: _Places = field(default_factory=lambda: defaultdict(list))
    optional: _Places = field(default_factory=lambda: defaultdict(list))
    not_implemented: _Places = field(default_factory=lambda: defaultdict(list))


def check_engine(root: Path) -> Report:
    report = Report()
    for source in read_sources(root):
        file = source.path.relative_to(root.parent)
        for wanted in source.imports:
            if _find(wanted.name) is _ABSENT:
                table = report.required if wanted.is_required else report.optional
                table[wanted.name].append(f"{file}:{wanted.line}")
        for call in source.calls:
            _check_call(source, call, f"{file}:{call.lineno}", report)
    return report


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return _ABSENT


def _check_call(source: Source, call: ast.Call, place: str, report: Report) -> None:
    name = source.dotted(call.func)
    if name is None:
        targets = _methods(source, call)
    elif (target := _find(name)) is _ABSENT:
        if not any(
            _find(wanted.name) is _ABSENT for wanted in source.imports if wanted.name in name
        ):
            report.optional[name].append(place)
        return
    elif hasattr(target, "octavo_lacks"):
        report.not_implemented[name].append(place)
        return
    else:
        targets = {name: (target, 0)}
    problems = {label: _problem(call, *target) for label, target in targets.items()}
    if None in problems.values():
        report.bound += 1
    elif problems and (name is not None or not _fits_own_method(source, call)):
        label = min(problems)
        report.unbound[f"{label}: {problems[label]}"].append(place)


def _methods(source: Source, call: ast.Call) -> dict[str, tuple[Any, int]]:
    """What a call of a method may reach, each with the count of arguments that it gets unseen."""
    if not isinstance(call.func, ast.Attribute):
        return {}
    receiver, method = last_name(call.func.value), call.func.attr
    names = source.names_behind(receiver)
    if "wrapper" in receiver.lower() and method in _WRAPPER_METHODS:
        names |= set(source.aliases.values())
    found = {name: _find(name) for name in names}
    # The receiver may be of a class that this package lacks, which is reported as such.
    if any(name.endswith("Wrapper") and found[name] is _ABSENT for name in names):
        return {}
    targets = {
        f"{name}.{method}": (getattr(owner, method), 1)
        for name, owner in found.items()
        if inspect.isclass(owner) and not hasattr(owner, "octavo_lacks")
        if inspect.isfunction(getattr(owner, method, None))
    }
    if targets and method in ("plan", "begin_forward"):
        # Engines put this in the method's place.
        targets |= {name: (found[name], 1) for name in names if name.endswith("fast_decode_plan")}
    return {label: target for label, target in targets.items() if target[0] is not _ABSENT}


def _fits_own_method(source: Source, call: ast.Call) -> bool:
    """Whether the receiver may be one of the engine's own objects."""
    given = {keyword.arg for keyword in call.keywords if keyword.arg}
    return any(
        function.name == last_name(call.func)
        and given <= {argument.arg for argument in function.args.args + function.args.kwonlyargs}
        and len(call.args) + len(given) >= len(function.args.args[1:]) - len(function.args.defaults)
        and len(call.args) < len(function.args.args)
        for function in source.functions
    )


def _problem(call: ast.Call, target: Callable[..., Any], unseen: int) -> str | None:
    """Why the call does not bind. Arguments behind * and ** are taken on trust."""
    plain = [argument for argument in call.args if not isinstance(argument, ast.Starred)]
    named = {keyword.arg: None for keyword in call.keywords if keyword.arg}
    is_whole = len(plain) + len(named) == len(call.args) + len(call.keywords)
    try:
        signature = inspect.signature(target)
        bind = signature.bind if is_whole else signature.bind_partial
        bind(*[None] * (unseen + len(plain)), **named)
    except TypeError as error:
        return str(error)
    return None
