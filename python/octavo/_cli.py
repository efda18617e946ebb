"""The `octavo` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="octavo", description="Kernels for LLM serving.")
    commands = parser.add_subparsers(dest="command", required=True)

    bench = commands.add_parser("bench", help="check and time workloads against floors and peers")
    bench.add_argument(
        "rows", nargs="*", help="ids (D1), letters (D) or groups (attention); default: all"
    )
    bench.add_argument(
        "--peers",
        default="all",
        help="all that are installed (default), none, or some of torch,cudnn,flashinfer,fa3",
    )
    output = bench.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print JSON")
    output.add_argument("--list", action="store_true", help="list the rows and run nothing")

    args = parser.parse_args(argv)
    from ._bench import command

    try:
        return command.bench(args.rows, peers=args.peers, as_json=args.json, only_list=args.list)
    except ValueError as error:
        bench.error(str(error))
