"""Attention over paged or ragged keys: the plan/run object and the one-call form."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, overload

import torch
from torch import Tensor

from ._arguments import KvCache, as_tensor, is_hnd, split_cache
from ._attention_options import AttendOptions, RunOptions, Scale, new_output, wide_tensors
from ._native import bound, converted, lib
from ._plans import Planned, gpu_index, new_bytes, new_lse, refuse_capture, upload_table

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Attention(Planned):
    """Decode, prefill, speculative verify and any mix of them: plan once a step, run once a layer.

    No call waits for the GPU, and both can be captured in a CUDA graph. An object serves one stream
    at a time, and must outlive the graphs that captured it.

    Args:
        head_dim_v: The size of a value and of the output, if not `head_dim`.
        page_size: Tokens in a page, or None for ragged keys.
        max_requests: The most requests in one plan.
        max_query_len: The most query rows in one request. A bound of 1 saves a launch.
        layout: The order of the token (N) and head (H) axes of the keys and values.
        dcp_world, dcp_rank: Decode context parallelism. This rank holds the positions p with
            p % dcp_world == dcp_rank of every sequence, packed densely.
        batch_invariant: A request's bits depend neither on its batch mates, nor on how its prefill
            was chunked, nor on graph capture. Keys are then never split among the SMs.
        share_prefixes: `plan` finds the requests that begin with the same pages, and `run` reads
            those once for each group. Page ids must stay as they are until the next `plan`.
        scratch: Dense uint8 on `device`, of any size and content. Objects on one stream may share
            it. By default the object allocates its own. See `attention_scratch_bytes`.
        on_fault: Receives the ValueError that `plan` would raise for a fault in this object's
            earlier GPU work. The plan then takes effect as usual.
    """

    def __init__(
        self,
        *,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        head_dim_v: int | None = None,
        page_size: int | None = 16,
        max_requests: int,
        max_query_len: int | None = None,
        layout: str = "NHD",
        dcp_world: int = 1,
        dcp_rank: int = 0,
        batch_invariant: bool = False,
        share_prefixes: bool = False,
        scratch: Tensor | None = None,
        device: torch.device | str | int = "cuda",
        on_fault: Callable[[ValueError], object] | None = None,
    ) -> None:
        self._is_hnd = is_hnd("Attention", layout)
        gpu = gpu_index("Attention", device)
        super().__init__(gpu, on_fault)
        spec = (
            *(num_qo_heads, num_kv_heads, head_dim, page_size, max_requests, max_query_len),
            *(head_dim_v, dcp_world, dcp_rank, batch_invariant, share_prefixes, gpu),
        )
        self._record = converted(new_bytes(lib.attention_record_bytes(), torch.device("cpu")))
        lib.attention_create(self._record, *spec)
        # Zeros are an empty plan, which a run finds if the first real one has only been captured.
        self._state = converted(new_bytes(lib.attention_state_bytes(*spec), self._device).zero_())
        native_scratch: object = scratch
        if scratch is None:
            scratch = new_bytes(lib.attention_scratch_bytes(*spec), self._device)
            native_scratch = converted(scratch)
        self._scratch = scratch
        # Takes q, k, v, page_table, out, causal, window_left, soft_cap, scale, k_scale and v_scale,
        # and optionally the rest. The flashinfer wrappers call it directly.
        self._native_run = bound(
            "attention_run", self._record, self._state, native_scratch, self._is_hnd
        )
        self._shares_prefixes = share_prefixes

    def plan(
        self,
        qo_indptr: Tensor | int,
        kv_lens: Tensor | None = None,
        page_table: Tensor | None = None,
        *,
        kv_indptr: Tensor | None = None,
        last_page_lens: Tensor | None = None,
        causal: bool = False,
        window_left: int | None = None,
        chunk_size: int | None = None,
        global_kv_lens: Tensor | None = None,
    ) -> None:
        """Take the lengths of one step and cut the batch into work.

        Index tensors are int32 or int64, on the host or the device. Those on the host may be
        overwritten once this returns, and are refused under graph capture. Keys are named by:

        - a dense `page_table` [requests, pages] and `kv_lens`;
        - a CSR `page_table` [pages], `kv_indptr`, and `kv_lens` or `last_page_lens`;
        - for ragged keys, `kv_indptr` in tokens and optionally `kv_lens`.

        A table on this object's device is not copied: each run reads the ids that it holds then.

        Args:
            qo_indptr: Where each request's rows start in `q`, [requests + 1]; or an int, for that
                many rows in every request.
            causal: Whether the last query sees the last key, and each earlier one a key fewer.
            window_left: How many positions before its own a query sees; None or -1 for all. Pages
                wholly behind every query's window are not read, and their ids may be -1.
            chunk_size: A query sees only its own chunk of this many positions; None or 0 for all.
            global_kv_lens: With `dcp_world`, the length of each sequence over all ranks. The other
                lengths count this rank's keys.
        """
        is_copy = self._on_gpu and isinstance(page_table, Tensor) and page_table.is_cpu
        if is_copy:
            assert page_table is not None
            page_table = upload_table("Attention.plan", page_table, self._device)
        fault = lib.attention_plan(
            self._record,
            self._state,
            self._scratch,
            qo_indptr,
            kv_lens,
            page_table,
            kv_indptr,
            last_page_lens,
            causal,
            window_left,
            chunk_size,
            global_kv_lens,
            self._on_fault is not None,
        )
        self._page_table = page_table
        self._table_is_copy = is_copy
        if fault is not None and self._on_fault is not None:
            self._on_fault(ValueError(fault))

    @overload
    def run(
        self,
        q: Tensor,
        kv_cache: KvCache,
        *,
        return_lse: Literal[False] = ...,
        **options: Unpack[RunOptions],
    ) -> Tensor: ...

    @overload
    def run(
        self,
        q: Tensor,
        kv_cache: KvCache,
        *,
        return_lse: Literal[True],
        **options: Unpack[RunOptions],
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    def run(
        self, q: Tensor, kv_cache: KvCache, *, return_lse: bool, **options: Unpack[RunOptions]
    ) -> Tensor | tuple[Tensor, Tensor]: ...

    def run(
        self,
        q: Tensor,
        kv_cache: KvCache,
        *,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        causal: bool | None = None,
        window_left: int | None = None,
        chunk_size: int | None = None,
        scale: Scale | None = None,
        k_scale: Scale = 1.0,
        v_scale: Scale = 1.0,
        out_scale: Scale = 1.0,
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        mask: Tensor | None = None,
        draft_mask: Tensor | None = None,
        lse_base2: bool = False,
        page_table: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Attend for one layer. Returns the output, or with `return_lse` the output and the LSE.

        Args:
            q: [rows, qo_heads, head_dim]. Rows beyond the plan's are padding. They, and rows that
                see no key, get output 0 and LSE -inf.
            kv_cache: A (k, v) pair, each [pages, page_size, kv_heads, head_dim] or, if ragged,
                [tokens, kv_heads, head_dim]; or one paged tensor with K and V on axis 1. The HND
                layout swaps the token and head axes.
            out: Where to write the output, [rows, qo_heads, head_dim_v].
            lse: Where to write the log-sum-exp of the scaled logits, float32 [rows, qo_heads].
            causal, window_left, chunk_size: Override the plan's.
            scale: Multiplies the logits, and is positive. By default 1 / sqrt(head_dim). Each scale
                is a float, or float32 on the device with one element or one for each KV head.
            k_scale, v_scale: Multiply the stored keys and values.
            out_scale: Multiplies the output, and leaves the LSE alone.
            soft_cap: Logits become soft_cap * tanh(logit / soft_cap).
            sinks: float32 [qo_heads]. One more logit for each head, which has no value.
            alibi_slopes: float32 [qo_heads]. Adds slope * (key's position - query's) to the logits.
            mask: Hides keys that the other options leave visible. It is bool, or uint8 with 8
                entries a byte from the lowest bit; true allows. [requests, queries, keys]; or
                [queries, keys] for one request; or flat, with each request's [q_len, kv_len] in
                turn, starting on a byte.
            draft_mask: In place of `mask`, for draft trees: [rows, queries] over the positions of
                the request's own queries. Earlier keys stay visible.
            lse_base2: Gives the LSE in base 2, not e.
            page_table: Overrides the plan's, on the device and shaped alike.
        """
        if page_table is None:
            page_table = self._page_table
            if self._table_is_copy:
                # The next plan frees the copy, which a graph would go on reading.
                refuse_capture("Attention.run")
        v: Tensor | None
        if type(kv_cache) is tuple and len(kv_cache) == 2:
            k, v = kv_cache  # Spares the usual case a call.
        else:
            k, v = split_cache("Attention.run", kv_cache)
        if out is None:
            out = new_output("Attention.run", q, k, v)
        if lse is None and (return_lse or self._shares_prefixes):
            lse = new_lse("Attention.run", q)
        wide_q, wide_out = wide_tensors(q, k, out)
        self._native_run(
            q,
            k,
            v,
            page_table,
            out,
            causal,
            window_left,
            soft_cap,
            scale,
            k_scale,
            v_scale,
            out_scale,
            lse,
            lse_base2,
            chunk_size,
            sinks,
            alibi_slopes,
            mask,
            draft_mask,
            wide_q,
            wide_out,
        )
        return (out, lse) if return_lse and lse is not None else out


@overload
def attend(
    q: Tensor,
    kv_cache: KvCache,
    qo_indptr: Tensor | int | None = ...,
    kv_lens: Tensor | None = ...,
    page_table: Tensor | None = ...,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[AttendOptions],
) -> Tensor: ...


@overload
def attend(
    q: Tensor,
    kv_cache: KvCache,
    qo_indptr: Tensor | int | None = ...,
    kv_lens: Tensor | None = ...,
    page_table: Tensor | None = ...,
    *,
    return_lse: Literal[True],
    **options: Unpack[AttendOptions],
) -> tuple[Tensor, Tensor]: ...


@overload
def attend(
    q: Tensor,
    kv_cache: KvCache,
    qo_indptr: Tensor | int | None = ...,
    kv_lens: Tensor | None = ...,
    page_table: Tensor | None = ...,
    *,
    return_lse: bool,
    **options: Unpack[AttendOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...


def attend(
    q: Tensor,
    kv_cache: KvCache,
    qo_indptr: Tensor | int | None = None,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    *,
    kv_indptr: Tensor | None = None,
    last_page_lens: Tensor | None = None,
    causal: bool = False,
    global_kv_lens: Tensor | None = None,
    max_query_len: int | None = None,
    layout: str = "NHD",
    dcp_world: int = 1,
    dcp_rank: int = 0,
    batch_invariant: bool = False,
    scratch: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    window_left: int | None = None,
    chunk_size: int | None = None,
    scale: Scale | None = None,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    out_scale: Scale = 1.0,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    draft_mask: Tensor | None = None,
    lse_base2: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Plan and run in one call, keeping nothing. The arguments are those of `Attention`.

    Heads and page size come from the tensors, and keys are paged if there is a `page_table`.
    Without `qo_indptr` the requests share the rows of `q` equally. With no index tensor at all,
    there is one request, which owns all the ragged keys.

    `scratch` also holds the plan here, so it has a least size; `attention_scratch_bytes` is enough.
    """
    k, v = split_cache("attend", kv_cache)
    if out is None:
        out = new_output("attend", q, k, v)
    if return_lse and lse is None:
        lse = new_lse("attend", q)
    if isinstance(page_table, Tensor) and page_table.is_cpu and as_tensor("attend", "q", q).is_cuda:
        page_table = upload_table("attend", page_table, q.device)
    arguments = (
        *(is_hnd("attend", layout), q, k, v, None, out, None, None, soft_cap),
        *(scale, k_scale, v_scale, out_scale, lse, lse_base2, None),
        *(sinks, alibi_slopes, mask, draft_mask),
        *wide_tensors(q, k, out),
        *(qo_indptr, kv_lens, page_table, kv_indptr, last_page_lens),
        *(causal, window_left, chunk_size, global_kv_lens),
        *(max_query_len, dcp_world, dcp_rank, batch_invariant),
    )
    if scratch is None:
        scratch = new_bytes(lib.attend(*arguments, None), q.device)
    lib.attend(*arguments, scratch)
    return (out, lse) if return_lse and lse is not None else out


def attention_scratch_bytes(
    *,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    head_dim_v: int | None = None,
    max_requests: int,
    max_query_len: int | None = None,
    share_prefixes: bool = False,
    device: torch.device | str | int = "cuda",
) -> int:
    """The scratch with which `Attention` and `attend` run at full speed.

    It is enough for any lengths, and for any value of the arguments that it does not take.
    """
    gpu = gpu_index("Attention", device)
    spec = (
        *(num_qo_heads, num_kv_heads, head_dim, 1, max_requests, max_query_len),
        *(head_dim_v, 1, 0, False, share_prefixes, gpu),
    )
    return int(lib.attention_state_bytes(*spec) + lib.attention_scratch_bytes(*spec))
