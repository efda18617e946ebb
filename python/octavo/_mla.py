"""Multi-head latent attention: the plan/run object, the one-call form and sparse attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, overload

import torch
from torch import Tensor

from ._attention_options import Scale
from ._mla_cache import Parts
from ._mla_options import (
    AttendOptions,
    Result,
    RunOptions,
    SparseOptions,
    all_options,
    layer_arguments,
)
from ._native import bound, converted, lib
from ._plans import Planned, gpu_index, new_bytes, refuse_capture, upload_table

if TYPE_CHECKING:
    from typing_extensions import Unpack


class MLA(Planned):
    """DeepSeek's attention over a paged latent cache: plan once a step, run once a layer.

    One object serves decode, speculative verify and prefill over a cached prefix. The arguments and
    the rules are those of `Attention`; `mla_scratch_bytes` gives the size for `scratch`.
    """

    def __init__(
        self,
        *,
        num_heads: int,
        page_size: int = 64,
        max_requests: int,
        dcp_world: int = 1,
        dcp_rank: int = 0,
        scratch: Tensor | None = None,
        device: torch.device | str | int = "cuda",
        on_fault: Callable[[ValueError], object] | None = None,
    ) -> None:
        gpu = gpu_index("MLA", device)
        super().__init__(gpu, on_fault)
        spec = (num_heads, page_size, max_requests, dcp_world, dcp_rank, gpu)
        self._record = converted(new_bytes(lib.mla_record_bytes(), torch.device("cpu")))
        lib.mla_create(self._record, *spec)
        # Zeros are an empty plan, which a run finds if the first real one has only been captured.
        self._state = converted(new_bytes(lib.mla_state_bytes(*spec), self._device).zero_())
        if scratch is None:
            scratch = _new_scratch(self._device)
        # The flashinfer wrapper calls it directly.
        self._native_run = bound("mla_run", self._record, self._state, scratch)

    def plan(
        self,
        qo_indptr: Tensor | int,
        kv_lens: Tensor | None = None,
        page_table: Tensor | None = None,
        *,
        kv_indptr: Tensor | None = None,
        last_page_lens: Tensor | None = None,
        causal: bool = False,
        global_kv_lens: Tensor | None = None,
    ) -> None:
        """Take the lengths of one step, as `Attention.plan` does. A page table is required."""
        table = page_table
        if self._on_gpu and isinstance(table, Tensor) and table.is_cpu:
            table = upload_table("MLA.plan", table, self._device)
        fault = lib.mla_plan(
            *(self._record, self._state, qo_indptr, kv_lens, table, causal),
            *(kv_indptr, last_page_lens, global_kv_lens, self._on_fault is not None),
        )
        self._page_table, self._table_is_copy = table, table is not page_table
        if fault is not None and self._on_fault is not None:
            self._on_fault(ValueError(fault))

    @overload
    def run(
        self,
        q: Parts,
        kv_cache: Parts,
        *,
        scale: Scale,
        return_lse: Literal[False] = ...,
        **options: Unpack[RunOptions],
    ) -> Tensor: ...

    @overload
    def run(
        self,
        q: Parts,
        kv_cache: Parts,
        *,
        scale: Scale,
        return_lse: Literal[True],
        **options: Unpack[RunOptions],
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    def run(
        self,
        q: Parts,
        kv_cache: Parts,
        *,
        scale: Scale,
        return_lse: bool,
        **options: Unpack[RunOptions],
    ) -> Result: ...

    def run(
        self,
        q: Parts,
        kv_cache: Parts,
        *,
        scale: Scale,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base2: bool = False,
        kv_scale: Scale | None = None,
        k_rope_scale: float = 1.0,
        out_scale: Scale = 1.0,
        sinks: Tensor | None = None,
        causal: bool | None = None,
        page_table: Tensor | None = None,
    ) -> Result:
        """Attend for one layer. Returns the output, or with `return_lse` the output and the LSE.

        Args:
            q: [rows, heads, 512 + 64 or 0], or its two parts as a pair. Rows beyond the plan's are
                padding. They, and rows that see no key, get output 0 and LSE -inf. Here and in the
                results, the rows may be two axes, [requests, queries].
            kv_cache: [pages, page_size, 512 + 64 or 0] in the dtype of `q` or FP8; or its two parts
                as a pair; or those and float32 block scales [pages, page_size, 4] of an FP8 latent;
                or DeepSeek's packed tokens, uint8 [pages, page_size, 656].
            scale: Multiplies the logits, and is positive. Like `kv_scale` and `out_scale`, a number
                or one float32 on the device. The model's follows from its head size before the
                projections were absorbed, so there is no default.
            out: Where to write the output, [rows, heads, 512], in the dtype of `q` or FP8.
            lse: Where to write the log-sum-exp of the scaled logits, float32 [rows, heads].
            lse_base2: Gives the LSE in base 2, not e.
            kv_scale: Multiplies everything that the cache stores.
            k_rope_scale: A further factor of an FP8 rotary part.
            out_scale: Multiplies the output, and leaves the LSE alone.
            sinks: float32 [heads]: one more logit, which has no value. Only rank 0 adds it.
            causal: Overrides the plan's.
            page_table: Overrides the plan's, on the device and shaped alike.
        """
        if page_table is None:
            page_table = self._page_table
            if self._table_is_copy:
                # The next plan frees the copy, which a graph would go on reading.
                refuse_capture("MLA.run")
        result, q, kv_cache, out, options = layer_arguments(
            "MLA.run",
            q,
            kv_cache,
            out,
            lse,
            return_lse,
            lse_base2,
            out_scale,
            sinks,
            kv_scale,
            k_rope_scale,
        )
        self._native_run(q, kv_cache, out, scale, page_table, causal, *options)
        return result


@overload
def mla_attend(
    q: Parts,
    kv_cache: Parts,
    qo_indptr: Tensor | int | None = ...,
    kv_lens: Tensor | None = ...,
    page_table: Tensor | None = ...,
    *,
    scale: Scale,
    return_lse: Literal[False] = ...,
    **options: Unpack[AttendOptions],
) -> Tensor: ...


@overload
def mla_attend(
    q: Parts,
    kv_cache: Parts,
    qo_indptr: Tensor | int | None = ...,
    kv_lens: Tensor | None = ...,
    page_table: Tensor | None = ...,
    *,
    scale: Scale,
    return_lse: Literal[True],
    **options: Unpack[AttendOptions],
) -> tuple[Tensor, Tensor]: ...


@overload
def mla_attend(
    q: Parts,
    kv_cache: Parts,
    qo_indptr: Tensor | int | None = ...,
    kv_lens: Tensor | None = ...,
    page_table: Tensor | None = ...,
    *,
    scale: Scale,
    return_lse: bool,
    **options: Unpack[AttendOptions],
) -> Result: ...


def mla_attend(
    q: Parts,
    kv_cache: Parts,
    qo_indptr: Tensor | int | None = None,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    *,
    scale: Scale,
    kv_indptr: Tensor | None = None,
    last_page_lens: Tensor | None = None,
    causal: bool = False,
    global_kv_lens: Tensor | None = None,
    dcp_world: int = 1,
    dcp_rank: int = 0,
    scratch: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    lse_base2: bool = False,
    kv_scale: Scale | None = None,
    k_rope_scale: float = 1.0,
    out_scale: Scale = 1.0,
    sinks: Tensor | None = None,
) -> Result:
    """MLA without a plan, keeping nothing. The arguments are those of `MLA`.

    Lengths on the device are read at every graph replay. With `qo_indptr=None` the requests share
    the rows of `q` equally.
    """
    result, q, kv_cache, out, options = layer_arguments(
        "mla_attend",
        q,
        kv_cache,
        out,
        lse,
        return_lse,
        lse_base2,
        out_scale,
        sinks,
        kv_scale,
        k_rope_scale,
    )
    if page_table is not None and getattr(page_table, "is_cpu", False) and q.is_cuda:
        page_table = upload_table("mla_attend", page_table, q.device)
    if scratch is None:
        scratch = _new_scratch(q.device)
    if not (
        kv_indptr is last_page_lens is global_kv_lens is None and dcp_world == 1 and dcp_rank == 0
    ):
        options = (
            *all_options(options),
            kv_indptr,
            last_page_lens,
            global_kv_lens,
            dcp_world,
            dcp_rank,
        )
    lib.mla_attend(
        q, kv_cache, out, scale, scratch, qo_indptr, kv_lens, page_table, causal, *options
    )
    return result


@overload
def mla_attend_sparse(
    q: Parts,
    kv_cache: Parts,
    slots: Tensor,
    *,
    scale: Scale,
    return_lse: Literal[False] = ...,
    **options: Unpack[SparseOptions],
) -> Tensor: ...


@overload
def mla_attend_sparse(
    q: Parts,
    kv_cache: Parts,
    slots: Tensor,
    *,
    scale: Scale,
    return_lse: Literal[True],
    **options: Unpack[SparseOptions],
) -> tuple[Tensor, Tensor]: ...


@overload
def mla_attend_sparse(
    q: Parts,
    kv_cache: Parts,
    slots: Tensor,
    *,
    scale: Scale,
    return_lse: bool,
    **options: Unpack[SparseOptions],
) -> Result: ...


def mla_attend_sparse(
    q: Parts,
    kv_cache: Parts,
    slots: Tensor,
    *,
    scale: Scale,
    counts: Tensor | None = None,
    scratch: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    lse_base2: bool = False,
    kv_scale: Scale | None = None,
    k_rope_scale: float = 1.0,
    out_scale: Scale = 1.0,
    sinks: Tensor | None = None,
) -> Result:
    """MLA in which each row of `q` attends to its own tokens. Otherwise as `MLA.run`.

    Args:
        slots: [rows, top_k] on the device: each is page id * page_size + place in the page, or -1
            for no token. A slot that is named twice counts twice.
        counts: How many of a row's slots to read at most, on the device. One for each row, or one
            for each of equal runs of rows, such as a request's queries.
    """
    result, q, kv_cache, out, options = layer_arguments(
        "mla_attend_sparse",
        q,
        kv_cache,
        out,
        lse,
        return_lse,
        lse_base2,
        out_scale,
        sinks,
        kv_scale,
        k_rope_scale,
    )
    if scratch is None:
        scratch = _new_scratch(q.device)
    lib.mla_attend_sparse(q, kv_cache, out, scale, scratch, slots, counts, *options)
    return result


def mla_scratch_bytes(device: torch.device | str | int = "cuda") -> int:
    """The scratch with which every MLA call runs at full speed, whatever its batch."""
    return int(lib.mla_scratch_bytes(gpu_index("mla_scratch_bytes", device)))


def _new_scratch(device: torch.device) -> Tensor:
    return new_bytes(mla_scratch_bytes(device), device)
