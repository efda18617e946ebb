"""The body of `octavo bench`."""

from __future__ import annotations

from collections.abc import Sequence

from . import registry, report
from .row import PEERS
from .runner import Runner


def parse_peers(text: str) -> Sequence[str]:
    names = {"all": PEERS, "none": ()}.get(text, text.split(","))
    for name in names:
        if name not in PEERS:
            raise ValueError(f"no peer is named {name!r}; the peers are {', '.join(PEERS)}")
    return names


def bench(names: Sequence[str], *, peers: str, as_json: bool, only_list: bool) -> int:
    """Returns the exit status: 1 if an answer was wrong or a row raised an error."""
    rows = registry.select(names)
    runner = Runner(parse_peers(peers))
    if only_list:
        print(report.as_list(rows))
        return 0
    results = [runner.run(row) for row in report.with_progress(rows)]
    print((report.as_json if as_json else report.as_table)(results, runner.ceilings))
    return int(any(result.status in ("wrong", "error") for result in results))
