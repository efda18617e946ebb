"""Making ranks agree on their tuning."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from .. import _tuning


def share_tuning(group: dist.ProcessGroup | None = None) -> None:
    """Give every rank the results of all ranks with its GPU and build; the lowest rank's win.

    Variants differ in rounding, so ranks that must compute the same bits call this after tuning.
    """
    ours = _tuning.results()
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, ours, group=group)
    for theirs in reversed(gathered):
        for owner in ours.keys() & theirs.keys():
            _tuning.add(owner, theirs[owner])
