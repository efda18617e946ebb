"""Writes docs/api.md from the signatures and docstrings of the `octavo` package."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from public_names import definitions, members, modules, parameters

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
HEAD = """\
# Python API

Every public name of `octavo`. `python tools/api_reference.py` writes this page from the code. The
package is typed, so an editor shows the arguments' types. [Errors and limits](errors-and-limits.md)
gives the rules that all ops keep, and [C++](cpp.md) has its own page.
"""
# Each topic's page in the manual, and the modules that define its names.
TOPICS = {
    "Attention": ("attention", "_attention"),
    "Attention patterns": ("attention-patterns", "_window_pools _cascade _block_sparse"),
    "MLA": ("mla", "_mla _mla_cache"),
    "KV cache": ("kv-cache", "_kv_cache _merge"),
    "Sampling": ("sampling", "_sampling _top_k _pack_bits"),
    "Layer ops": ("layers", "_norm _activation _rope"),
    "GEMM and MoE": ("gemm-and-moe", "_gemm _moe"),
    "Tuning": ("tuning", "_tuning"),
    "transformers": ("transformers", "_transformers"),
    "Faults and features": ("errors-and-limits", "_runtime _info"),
}


def _signature(name: str, value: Any) -> str:
    call = f"{name}({', '.join(parameters(value))})"
    return f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```"


def _prose(value: Any) -> Iterator[str]:
    """The docstring, with its list of arguments or attributes as Markdown."""
    docstring = inspect.cleandoc(value.__doc__ or "")
    text, _, arguments = docstring.replace("\nAttributes:\n", "\nArgs:\n").partition("\nArgs:\n")
    arguments, _, after = arguments.partition("\n\n")
    yield text.strip()
    arguments = re.sub(r"^    (\w[\w, ]*):", r"- **\1**:", arguments, flags=re.MULTILINE)
    yield arguments.replace("\n        ", "\n  ")
    yield after


def _entry(name: str, value: Any) -> Iterator[str]:
    yield from (f"### {name}", _signature(name, value), *_prose(value))
    if inspect.isclass(value):
        for key, member in members(value).items():
            if isinstance(member, property):
                yield f"`{value.__name__}.{key}`: {member.__doc__}"
            elif inspect.isfunction(member):
                yield from (_signature(f"{value.__name__}.{key}", member), *_prose(member))


def page() -> str:
    names = {
        f"{module.__name__}.{name}": value
        for module in modules("octavo")
        for name, value in definitions(module).items()
    }
    blocks = [HEAD.strip()]
    for topic, (manual, sources) in TOPICS.items():
        blocks += [f"## {topic}", f"See [the manual]({manual}.md)."]
        for source in sources.split():
            for name in [
                n for n, value in names.items() if value.__module__.endswith(f".{source}")
            ]:
                blocks += _entry(name, names.pop(name))
    if names:
        raise LookupError(f"TOPICS has no place for {', '.join(names)}")
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
