"""`python -m flashinfer`."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from octavo import _cli

from . import __version__
from ._engine_check import check_engine


def _show_config() -> int:
    print("This is not FlashInfer. It is Octavo, which serves FlashInfer's Python interface.")
    print("Its kernels are compiled ahead of time: there is no JIT cache and nothing to download.")
    print(f"\nflashinfer {__version__} at {Path(__file__).parent}")
    return _cli.main(["info"])


def _engine_folder(engine: str) -> Path | None:
    if Path(engine).exists():
        return Path(engine).resolve()
    spec = importlib.util.find_spec(engine) if engine.isidentifier() else None
    folders = (spec and spec.submodule_search_locations) or ()
    return next(map(Path, folders), None)


def _check_engine(folder: Path, show_all: bool) -> int:
    report = check_engine(folder)
    failed = sum(map(len, report.unbound.values()))
    print(f"{report.bound} calls bind to Octavo's signatures, and {failed} do not.")
    for title, table, is_shown in (
        ("Calls that do not bind", report.unbound, True),
        ("Missing, and imported when a module of the engine loads", report.required, True),
        ("Missing, and imported only on use or in a `try`", report.optional, show_all),
        ("Called somewhere, and not implemented", report.not_implemented, show_all),
    ):
        print(f"\n{title}: {len(table)}" + ("" if is_shown or not table else " (see --all)"))
        for name, places in sorted(table.items()) if is_shown else ():
            more = f" and {len(places) - 1} more" if len(places) > 1 else ""
            print(f"  {name}  ({places[0]}{more})")
    return 1 if failed else 0


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="flashinfer", description="FlashInfer's Python interface, served by Octavo."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("show-config", help="say what is installed")
    check = commands.add_parser(
        "check-engine", help="bind an engine's FlashInfer calls to this package, without running it"
    )
    check.add_argument("engine", help="an installed package, such as vllm, or a path")
    check.add_argument("--all", action="store_true", help="list the optional names too")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.command == "show-config":
        return _show_config()
    folder = _engine_folder(args.engine)
    if folder is None:
        parser.error(f"{args.engine} is neither an installed package nor a path")
    return _check_engine(folder, args.all)


if __name__ == "__main__":
    sys.exit(main())
