"""Models whose layers have different sliding windows, with one page pool for each window."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ._attention import Attention, attention_scratch_bytes
from ._plans import gpu_index, new_bytes

Window = int | None
_Value = TypeVar("_Value")


class WindowPools:
    """One `Attention` for each window. `plan` plans them all, and `pools[window]` runs a layer.

    The arguments are those of `Attention`, and the windows share one scratch. An argument that may
    be a mapping then gives each window its own value.

    Args:
        windows: Each layer's or each pool's `window_left`, with None or -1 for full attention.
    """

    def __init__(
        self,
        windows: Iterable[Window],
        *,
        num_qo_heads: int | Mapping[Window, int],
        num_kv_heads: int | Mapping[Window, int],
        head_dim: int | Mapping[Window, int],
        head_dim_v: int | Mapping[Window, int] | None = None,
        page_size: int | Mapping[Window, int] = 16,
        max_requests: int,
        max_query_len: int | None = None,
        layout: str = "NHD",
        dcp_world: int = 1,
        dcp_rank: int = 0,
        batch_invariant: bool = False,
        scratch: Tensor | None = None,
        device: torch.device | str | int = "cuda",
        on_fault: Callable[[ValueError], object] | None = None,
    ) -> None:
        op = "WindowPools"
        keys = _distinct(op, windows)
        heads = _heads_of(op, keys, num_qo_heads, num_kv_heads, head_dim, head_dim_v)
        page_sizes = _spread(op, "page_size", page_size, keys)
        if scratch is None:
            gpu = gpu_index(op, device)
            size = _scratch_bytes(heads, max_requests, max_query_len, device)
            scratch = new_bytes(size, torch.device("cpu") if gpu < 0 else torch.device("cuda", gpu))
        self._pools = {
            window: Attention(
                num_qo_heads=own.num_qo_heads,
                num_kv_heads=own.num_kv_heads,
                head_dim=own.head_dim,
                head_dim_v=own.head_dim_v,
                page_size=tokens,
                max_requests=max_requests,
                max_query_len=max_query_len,
                layout=layout,
                dcp_world=dcp_world,
                dcp_rank=dcp_rank,
                batch_invariant=batch_invariant,
                scratch=scratch,
                device=device,
                on_fault=on_fault,
            )
            for window, own, tokens in zip(keys, heads, page_sizes, strict=True)
        }

    @property
    def windows(self) -> tuple[Window, ...]:
        """The distinct windows, in the order first given."""
        return tuple(self._pools)

    def __getitem__(self, window: Window) -> Attention:
        """The object that runs the layers of this window against their pool."""
        try:
            return self._pools[window]
        except KeyError:
            raise KeyError(f"WindowPools: window must be in {self.windows}, got {window}") from None

    def plan(
        self,
        qo_indptr: Tensor | int,
        kv_lens: Tensor | Mapping[Window, Tensor] | None,
        page_tables: Mapping[Window, Tensor],
        *,
        kv_indptr: Tensor | Mapping[Window, Tensor] | None = None,
        last_page_lens: Tensor | Mapping[Window, Tensor] | None = None,
        causal: bool = False,
        chunk_size: int | Mapping[Window, int | None] | None = None,
        global_kv_lens: Tensor | Mapping[Window, Tensor] | None = None,
    ) -> None:
        """Plan one step for every window. The arguments are those of `Attention.plan`.

        A page wholly behind its window is never read. Either leave its entry in the table with any
        id, such as -1, or drop the entry and count only the other keys in that window's lengths.
        Chunks need the first way. After an error, plan again before any run.
        """
        op, keys = "WindowPools.plan", self.windows
        if not isinstance(page_tables, Mapping):
            found = type(page_tables).__name__
            raise TypeError(f"{op}: page_tables must map each window to a table, got {found}")
        tables: list[Tensor] = _spread(op, "page_tables", page_tables, keys)
        for window, lens, table, indptr, last, chunk, whole in zip(
            keys,
            _spread(op, "kv_lens", kv_lens, keys),
            tables,
            _spread(op, "kv_indptr", kv_indptr, keys),
            _spread(op, "last_page_lens", last_page_lens, keys),
            _spread(op, "chunk_size", chunk_size, keys),
            _spread(op, "global_kv_lens", global_kv_lens, keys),
            strict=True,
        ):
            self._pools[window].plan(
                qo_indptr,
                lens,
                table,
                kv_indptr=indptr,
                last_page_lens=last,
                causal=causal,
                window_left=window,
                chunk_size=chunk,
                global_kv_lens=whole,
            )


class PoolCapacities(NamedTuple):
    """The sizes of the buffers that serve any step of a `WindowPools`."""

    page_ids: dict[Window, int]
    """Entries of each window's CSR table."""
    indptr: int
    """Entries of `qo_indptr`, and of each `kv_indptr`."""
    scratch_bytes: int


def window_pool_capacities(
    windows: Iterable[Window],
    *,
    num_pages: int | None = None,
    pages_per_window: Mapping[Window, int] | None = None,
    max_kv_len: int | None = None,
    num_qo_heads: int | Mapping[Window, int],
    num_kv_heads: int | Mapping[Window, int],
    head_dim: int | Mapping[Window, int],
    head_dim_v: int | Mapping[Window, int] | None = None,
    page_size: int | Mapping[Window, int] = 16,
    max_requests: int,
    max_query_len: int | None = None,
    device: torch.device | str | int = "cuda",
) -> PoolCapacities:
    """Size the index buffers and the scratch of a `WindowPools`, whose arguments the others are.

    Args:
        num_pages: The pages of the one pool that serves every window.
        pages_per_window: In its place, the pages of each window's own pool.
        max_kv_len: The longest request. Without it, a table has room for each page of its pool
            once. With it, there is room for every page of every request, as a table needs when
            requests share pages or when it keeps the entries of freed ones.
    """
    op = "window_pool_capacities"
    if (num_pages is None) == (pages_per_window is None):
        found = "neither" if num_pages is None else "both"
        raise ValueError(f"{op}: one of num_pages and pages_per_window must be given, got {found}")
    keys = _distinct(op, windows)
    heads = _heads_of(op, keys, num_qo_heads, num_kv_heads, head_dim, head_dim_v)
    scratch_bytes = _scratch_bytes(heads, max_requests, max_query_len, device)
    name = "num_pages" if pages_per_window is None else "pages_per_window"
    pools = _spread(op, name, num_pages if pages_per_window is None else pages_per_window, keys)
    page_sizes = _spread(op, "page_size", page_size, keys)
    longest = 0 if max_kv_len is None else _at_least(op, "max_kv_len", max_kv_len, 0)
    page_ids = {
        window: max(
            _at_least(op, name, pages, 0),
            max_requests * -(-longest // _at_least(op, "page_size", tokens, 1)),
        )
        for window, pages, tokens in zip(keys, pools, page_sizes, strict=True)
    }
    return PoolCapacities(page_ids, max_requests + 1, scratch_bytes)


class _Heads(NamedTuple):
    num_qo_heads: int
    num_kv_heads: int
    head_dim: int
    head_dim_v: int | None


def _heads_of(
    op: str, windows: tuple[Window, ...], *sizes: int | Mapping[Window, int] | None
) -> list[_Heads]:
    columns = (_spread(op, *named, windows) for named in zip(_Heads._fields, sizes, strict=True))
    return [_Heads._make(row) for row in zip(*columns, strict=True)]


def _scratch_bytes(
    heads: list[_Heads], requests: int, queries: int | None, device: torch.device | str | int
) -> int:
    return max(
        attention_scratch_bytes(
            **own._asdict(), max_requests=requests, max_query_len=queries, device=device
        )
        for own in heads
    )


def _at_least(op: str, name: str, value: object, low: int) -> int:
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{op}: {name} must be an int, got {type(value).__name__}") from None
    if number < low:
        raise ValueError(f"{op}: {name} must be at least {low}, got {number}")
    return number


def _distinct(op: str, windows: Iterable[Window]) -> tuple[Window, ...]:
    if not isinstance(windows, Iterable):
        raise TypeError(f"{op}: windows must be a sequence, got {type(windows).__name__}")
    checked = (None if w is None else _at_least(op, "each window", w, -1) for w in windows)
    distinct = tuple(dict.fromkeys(checked))
    if not distinct:
        raise ValueError(f"{op}: windows must name at least one window, got none")
    return distinct


def _spread(
    op: str, name: str, value: _Value | Mapping[Window, _Value], windows: tuple[Window, ...]
) -> list[_Value]:
    """The value of an argument for each window."""
    if not isinstance(value, Mapping):
        return [value] * len(windows)
    if set(value) != set(windows):
        raise ValueError(f"{op}: {name} must have the keys {windows}, got {tuple(value)}")
    return [value[window] for window in windows]
