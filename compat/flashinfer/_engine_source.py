"""Finds the uses of FlashInfer in an engine's source, which is parsed and never run."""

from __future__ import annotations

import ast
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

_PACKAGE = "flashinfer"
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Import:
    name: str
    line: int
    # Outside any function and `try`, so that the engine's module fails to load without it.
    is_required: bool


@dataclass
class Source:
    """One file. Scopes are not told apart: a name means the same throughout."""

    path: Path
    imports: list[Import] = field(default_factory=list)
    calls: list[ast.Call] = field(default_factory=list)
    functions: list[_Function] = field(default_factory=list)
    # From the file's own names to FlashInfer's.
    aliases: dict[str, str] = field(default_factory=dict)
    # What it imports from elsewhere, which may be one of FlashInfer's names passed on.
    borrowed: dict[str, tuple[str, str]] = field(default_factory=dict)
    # What each variable or attribute is assigned or annotated with.
    origins: defaultdict[str, list[ast.expr]] = field(default_factory=lambda: defaultdict(list))

    def dotted(self, node: ast.AST) -> str | None:
        """FlashInfer's name for an expression, if it is one."""
        if isinstance(node, ast.Name):
            return self.aliases.get(node.id)
        owner = self.dotted(node.value) if isinstance(node, ast.Attribute) else None
        return owner and f"{owner}.{last_name(node)}"

    def names_behind(self, variable: str) -> set[str]:
        nodes = (node for origin in self.origins.get(variable, ()) for node in ast.walk(origin))
        return {name for node in nodes if (name := self.dotted(node))}


def last_name(node: ast.AST) -> str:
    """`c` of `a.b.c`, and of `a.b.c[0]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def read_sources(root: Path) -> list[Source]:
    """The files under `root` that use FlashInfer, less the engine's tests."""
    sources = list(_parsed(root))
    exported = {
        (source.path.parent.name if source.path.stem == "__init__" else source.path.stem, own): name
        for source in sources
        for own, name in source.aliases.items()
    }
    for source in sources:
        for own, origin in source.borrowed.items():
            if origin in exported:
                source.aliases.setdefault(own, exported[origin])
    return [source for source in sources if source.aliases]


def _parsed(root: Path) -> Iterator[Source]:
    for path in sorted(root.rglob("*.py")) if root.is_dir() else [root]:
        text = path.read_bytes()
        if _PACKAGE.encode() in text and not {"test", "tests"} & set(path.relative_to(root).parts):
            try:
                tree = ast.parse(text, path)
            except (SyntaxError, ValueError) as error:  # A template, or for a later Python.
                warnings.warn(f"{path} is left out: {error}", stacklevel=1)
                continue
            source = Source(path)
            _read(tree, source, is_required=True)
            yield source


def _is_ours(module: object) -> bool:
    return isinstance(module, str) and module.split(".")[0] == _PACKAGE


def _read(node: ast.AST, source: Source, is_required: bool) -> None:
    def add(own: str, name: str, line: int, is_required: bool) -> None:
        source.aliases[own] = name
        source.imports.append(Import(name, line, is_required))

    match node:
        case ast.Import(names):
            for alias in (alias for alias in names if _is_ours(alias.name)):
                add(alias.asname or _PACKAGE, alias.name, node.lineno, is_required)
                source.aliases[_PACKAGE] = _PACKAGE
        case ast.ImportFrom(str(module), names, level):
            for alias in names:
                own = alias.asname or alias.name
                if level == 0 and _is_ours(module):
                    add(own, f"{module}.{alias.name}", node.lineno, is_required)
                else:
                    source.borrowed[own] = module.rpartition(".")[2], alias.name
        # A lazy import: own = helper("flashinfer.module", "name").
        case ast.Assign(
            [ast.Name(own)], ast.Call(_, [ast.Constant(str(module)), ast.Constant(str(name))])
        ) if _is_ours(module):
            add(own, f"{module}.{name}", node.lineno, False)
        case ast.Assign([target], ast.Call(origin)) | ast.AnnAssign(target, origin):
            source.origins[last_name(target)].append(origin)
        case ast.arg(name, ast.expr() as origin):
            source.origins[name].append(origin)
        case ast.Call():
            source.calls.append(node)
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            source.functions.append(node)
            is_required = False
        case ast.Try(_, [_, *_]):
            is_required = False
        case ast.If(test) if last_name(test) == "TYPE_CHECKING":
            is_required = False
    for child in ast.iter_child_nodes(node):
        _read(child, source, is_required)
