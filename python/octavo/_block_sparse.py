"""Block-sparse attention on the paged kernels: row blocks are requests, and columns are pages."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, overload

import torch
from torch import Tensor

from ._arguments import as_tensor
from ._attention import Attention
from ._attention_options import FloatScaleOptions, HeadOptions, Scale, new_output
from ._plans import new_lse, upload_table

if TYPE_CHECKING:
    from typing_extensions import Unpack


class BlockSparseAttention:
    """Each block of query rows attends to its own list of blocks of keys, alike in every head.

    The other arguments are those of `Attention`.

    Args:
        block_size: The rows and the keys of a block. The last row block may be shorter.
        max_rows: The most query rows in one plan.
    """

    def __init__(
        self,
        *,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        head_dim_v: int | None = None,
        block_size: tuple[int, int],
        max_rows: int,
        scratch: Tensor | None = None,
        device: torch.device | str | int = "cuda",
        on_fault: Callable[[ValueError], object] | None = None,
    ) -> None:
        op = "BlockSparseAttention"
        if not isinstance(block_size, tuple | list) or len(block_size) != 2:
            raise TypeError(f"{op}: block_size must be a pair of ints, got {block_size!r}")
        if min(block_size) < 1:
            raise ValueError(f"{op}: block_size must be positive, got {block_size}")
        self._rows, self._columns = block_size
        self._attention = Attention(
            num_qo_heads=num_qo_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            head_dim_v=head_dim_v,
            page_size=self._columns,
            max_requests=-(-max_rows // self._rows),
            max_query_len=self._rows,
            scratch=scratch,
            device=device,
            on_fault=on_fault,
        )
        self._mask: Tensor | None = None

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        query_rows: int,
        *,
        mask: Tensor | None = None,
        causal: bool = False,
    ) -> None:
        """Take a pattern in the BSR form. Nothing waits for the GPU.

        Args:
            indptr, indices: Row block i sees the key blocks `indices[indptr[i]:indptr[i + 1]]`.
            query_rows: How many rows of `q` the pattern covers. Later ones are padding.
            mask: bool [len(indices), *block_size] on the device: what is visible within each block.
            causal: A row block's last query sees the last key that it lists, and each earlier one a
                key fewer. So list the diagonal block last, and none beyond it. A short last row
                block lines up with the end of its keys too.
        """
        op = "BlockSparseAttention.plan"
        if query_rows < 0:
            raise ValueError(f"{op}: query_rows must be at least 0, got {query_rows}")
        blocks = -(-query_rows // self._rows)
        _check_shape(op, "indptr", indptr, (blocks + 1,))
        _check_shape(op, "indices", indices, (None,))
        if mask is not None:
            _check_shape(op, "mask", mask, (len(indices), self._rows, self._columns))
            if mask.dtype != torch.bool:
                raise TypeError(f"{op}: mask must have dtype bool, got {mask.dtype}")
        self._attention.plan(
            (torch.arange(blocks + 1, device=indptr.device) * self._rows).clamp_(max=query_rows),
            None,
            indices,
            kv_indptr=indptr,
            last_page_lens=indptr.new_full((1,), self._columns).expand(blocks),
            causal=causal,
        )
        self._mask = None if mask is None or blocks == 0 else _by_rows(mask, indptr)

    @overload
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        return_lse: Literal[False] = ...,
        **options: Unpack[HeadOptions],
    ) -> Tensor: ...

    @overload
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        return_lse: Literal[True],
        **options: Unpack[HeadOptions],
    ) -> tuple[Tensor, Tensor]: ...

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        scale: Scale | None = None,
        k_scale: Scale = 1.0,
        v_scale: Scale = 1.0,
        out_scale: Scale = 1.0,
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
        lse_base2: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """As `Attention.run`, with `k` and `v` as [keys, kv_heads, dim] in whole blocks."""
        op = "BlockSparseAttention.run"
        if self._mask is not None:
            _refuse_capture(op, self._attention, "a plan with a mask")
        return self._attention.run(
            q,
            (_as_pages(op, "k", k, self._columns), _as_pages(op, "v", v, self._columns)),
            out=out,
            lse=lse,
            return_lse=return_lse,
            scale=scale,
            k_scale=k_scale,
            v_scale=v_scale,
            out_scale=out_scale,
            soft_cap=soft_cap,
            sinks=sinks,
            mask=self._mask,
            lse_base2=lse_base2,
        )


class VariableBlockSparseAttention:
    """Block-sparse attention in which each KV head has its own pattern and its own block sizes.

    Tensors have their heads first: [heads, tokens, dim]. The other arguments are those of
    `Attention`.

    Args:
        max_row_blocks: The most row blocks of one head.
        key_step: Divides the size of every block of keys. A multiple of 8 loads them faster.
    """

    def __init__(
        self,
        *,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        head_dim_v: int | None = None,
        max_row_blocks: int,
        key_step: int = 1,
        scratch: Tensor | None = None,
        device: torch.device | str | int = "cuda",
        on_fault: Callable[[ValueError], object] | None = None,
    ) -> None:
        if num_kv_heads < 1 or num_qo_heads % num_kv_heads != 0:
            raise ValueError(
                "VariableBlockSparseAttention: num_qo_heads must be a multiple of num_kv_heads, "
                f"{num_kv_heads}, got {num_qo_heads}"
            )
        self._kv_heads, self._group = num_kv_heads, num_qo_heads // num_kv_heads
        self._key_step = key_step
        # The KV heads lie end to end, as one head with that many times the rows and the keys.
        self._attention = Attention(
            num_qo_heads=self._group,
            num_kv_heads=1,
            head_dim=head_dim,
            head_dim_v=head_dim_v,
            page_size=key_step,
            max_requests=num_kv_heads * max_row_blocks,
            scratch=scratch,
            device=device,
            on_fault=on_fault,
        )
        self._tokens: tuple[int, int] | None = None

    def plan(
        self, visible: Tensor, row_sizes: Tensor, key_sizes: Tensor, *, causal: bool = False
    ) -> None:
        """Take a pattern. The size of its table depends on the data, so this waits for the GPU.

        Args:
            visible: bool [kv_heads, row blocks, key blocks].
            row_sizes: Integers [kv_heads, row blocks], with the same sum in every head.
            key_sizes: Likewise, [kv_heads, key blocks].
            causal: As in `BlockSparseAttention.plan`.
        """
        op, device = "VariableBlockSparseAttention.plan", self._attention.device
        _check_shape(op, "visible", visible, (self._kv_heads, None, None))
        if visible.dtype != torch.bool:
            raise TypeError(f"{op}: visible must have dtype bool, got {visible.dtype}")
        tokens = (
            _total(op, "row_sizes", row_sizes, (self._kv_heads, visible.shape[1]), 1),
            _total(op, "key_sizes", key_sizes, (self._kv_heads, visible.shape[2]), self._key_step),
        )
        visible, pages = visible.to(device), key_sizes.to(device) // self._key_step
        first_pages = _offsets(pages)[:-1].view_as(pages)
        head, _, column = visible.nonzero(as_tuple=True)
        counts = pages[head, column]
        table = (first_pages[head, column] - _offsets(counts)[:-1]).int().repeat_interleave(counts)
        table += torch.arange(len(table), dtype=torch.int32, device=device)
        listed = (visible * pages[:, None]).sum(-1).flatten()
        self._attention.plan(
            _offsets(row_sizes),
            listed * self._key_step,
            table,
            kv_indptr=_offsets(listed),
            causal=causal,
        )
        self._tokens = tokens

    @overload
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        return_lse: Literal[False] = ...,
        **options: Unpack[FloatScaleOptions],
    ) -> Tensor: ...

    @overload
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        return_lse: Literal[True],
        **options: Unpack[FloatScaleOptions],
    ) -> tuple[Tensor, Tensor]: ...

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        scale: float | None = None,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
        out_scale: float = 1.0,
        soft_cap: float | None = None,
        lse_base2: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """As `Attention.run`, with the heads first in every tensor, `lse` too.

        With several query heads to a KV head, or with heads that do not lie end to end in memory,
        the tensors are copied into the kernels' order and back.
        """
        op, heads = "VariableBlockSparseAttention.run", self._kv_heads * self._group
        if self._tokens is None:
            raise ValueError(f"{op}: plan must be called first, got no plan")
        _refuse_capture(op, self._attention, "a plan of variable blocks")
        rows, keys = self._tokens
        _check_shape(op, "q", q, (heads, rows, None))
        _check_shape(op, "k", k, (self._kv_heads, keys, None))
        _check_shape(op, "v", v, (self._kv_heads, keys, None))
        if out is None:
            out = new_output(op, q, k, v)
        _check_shape(op, "out", out, (heads, rows, None))
        if lse is None and return_lse:
            lse = new_lse(op, q)
        if lse is not None:
            _check_shape(op, "lse", lse, (heads, rows))
        own_out = self._new_rows(out)
        own_lse = None if lse is None else self._new_rows(lse)
        self._attention.run(
            self._as_rows(q).flatten(0, 1),
            [_as_pages(op, "k", side.flatten(0, 1)[:, None], self._key_step) for side in (k, v)],
            out=own_out.flatten(0, 1),
            lse=None if own_lse is None else own_lse.flatten(0, 1),
            scale=scale,
            k_scale=k_scale,
            v_scale=v_scale,
            out_scale=out_scale,
            soft_cap=soft_cap,
            lse_base2=lse_base2,
        )
        for given, own in ((out, own_out), (lse, own_lse)):
            if given is not None and own is not None and not _joins(self._as_rows(given)):
                self._as_rows(given).copy_(own)
        return (out, lse) if return_lse and lse is not None else out

    def _as_rows(self, tensor: Tensor) -> Tensor:
        """A view as [kv_heads, rows, group, ...]."""
        return torch.unflatten(tensor, 0, (self._kv_heads, self._group)).transpose(1, 2)

    def _new_rows(self, result: Tensor) -> Tensor:
        """Where the kernels write `result`: in place if they can."""
        view = self._as_rows(result)
        return view if _joins(view) else view.new_empty(view.shape)


def _joins(rows: Tensor) -> bool:
    """Whether its first two axes can be viewed as one."""
    return len(rows) == 1 or rows.stride(0) == rows.shape[1] * rows.stride(1)


def _refuse_capture(op: str, attention: Attention, what: str) -> None:
    """Such a plan makes a tensor that the next one frees, and a graph would go on reading it."""
    if attention.device.type != "cuda" or torch.compiler.is_compiling():
        return
    if torch.cuda.is_current_stream_capturing():
        raise ValueError(f"{op}: {what} must run outside graph capture, got a capturing stream")


def _check_shape(op: str, name: str, tensor: Tensor, shape: tuple[int | None, ...]) -> None:
    found = as_tensor(op, name, tensor).shape
    if len(found) != len(shape) or any(
        wanted is not None and wanted != size for wanted, size in zip(shape, found, strict=True)
    ):
        text = ", ".join("*" if size is None else str(size) for size in shape)
        raise ValueError(f"{op}: {name} must have shape [{text}], got {list(found)}")


def _as_pages(op: str, name: str, side: Tensor, page_size: int) -> Tensor:
    _check_shape(op, name, side, (None, None, None))
    if len(side) % page_size != 0:
        raise ValueError(f"{op}: {name} must have a multiple of {page_size} keys, got {len(side)}")
    return torch.unflatten(side, 0, (len(side) // page_size, page_size))


def _offsets(sizes: Tensor) -> Tensor:
    return torch.nn.functional.pad(sizes.flatten().cumsum(0), (1, 0))


def _total(op: str, name: str, sizes: Tensor, shape: tuple[int, int], step: int) -> int:
    """Checks the block sizes of every head, and returns the sum that they have in common."""
    _check_shape(op, name, sizes, shape)
    if sizes.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{op}: {name} must have dtype int32 or int64, got {sizes.dtype}")
    sizes = sizes.cpu()
    bad = sizes[(sizes < 0) | (sizes % step != 0)]
    if len(bad) > 0:
        raise ValueError(f"{op}: {name} must be multiples of {step} from 0, got {int(bad[0])}")
    totals = sizes.sum(1).tolist()
    if len(set(totals)) > 1:
        raise ValueError(f"{op}: {name} must have the same sum in every head, got {totals}")
    return int(totals[0])


def _by_rows(mask: Tensor, indptr: Tensor) -> Tensor:
    """Blocks as a flat mask. Bad offsets, which the plan reports, give any order within bounds."""
    blocks, rows, _ = mask.shape
    starts = indptr.long().contiguous()
    if starts.is_cpu and mask.is_cuda:
        starts = upload_table("BlockSparseAttention.plan", starts, mask.device)
    place = torch.arange(blocks * rows, device=mask.device) + starts[0] * rows
    owner = (torch.searchsorted(starts * rows, place, right=True) - 1).clamp_(0, len(starts) - 2)
    first, count = starts[owner], (starts[owner + 1] - starts[owner]).clamp_(min=1)
    place -= first * rows
    block = (first + place % count).clamp_(0, blocks - 1)
    return mask[block, (place // count).clamp_(0, rows - 1)].flatten()
