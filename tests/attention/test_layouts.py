"""The ways to lay tensors out and to name keys."""

import pytest
import torch

from attention.batch import MIXED, Batch
from attention.cases import both_places, inside


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("storage", ["pair", "joint", "halves"])
@pytest.mark.parametrize("page_size", [16, 5])
def test_paged_storage(device, layout, storage, page_size):
    Batch(device, *MIXED, layout=layout, storage=storage, page_size=page_size).verify()


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("storage", ["pair", "halves"])
@pytest.mark.parametrize("table", ["indptr", "gaps"])
def test_ragged_storage(device, layout, storage, table):
    Batch(device, *MIXED, page_size=None, layout=layout, storage=storage, table=table).verify()


@pytest.mark.parametrize("storage", ["pair", "joint"])
def test_pages_of_one_need_no_token_axis(device, storage):
    batch = Batch(device, *MIXED, page_size=1, storage=storage)
    batch.kv = batch.kv.squeeze(2) if storage == "joint" else [t.squeeze(1) for t in batch.kv]
    batch.verify()


def test_k_and_v_with_different_strides(device):
    batch = Batch(device, *MIXED)
    batch.kv = batch.kv[0], batch.kv[1].transpose(0, 2).contiguous().transpose(0, 2)
    batch.verify()


@pytest.mark.parametrize("table", ["dense", "csr", "csr_lens"])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@both_places
@pytest.mark.parametrize("step", [1, 2])
def test_index_tensors(device, table, index_dtype, host_lengths, step):
    options = {"table": table, "index_dtype": index_dtype, "host_lengths": host_lengths}
    batch = Batch(device, *MIXED, heads=(4, 1), dim=64, **options)
    for name, tensor in batch.indices.items():
        batch.indices[name] = torch.stack([tensor, *[tensor * 0 - 7] * (step - 1)], -1)[..., 0]
    batch.verify()


@pytest.mark.gpu
@pytest.mark.parametrize("on_host", ["qo_indptr", "kv_indptr", "last_page_lens", "page_table"])
def test_each_index_tensor_may_lie_on_the_host(on_host):
    batch = Batch("cuda", *MIXED, table="csr")
    batch.indices[on_host] = batch.indices[on_host].cpu().long()
    batch.verify()


def test_a_transposed_table(device):
    batch = Batch(device, *MIXED)
    batch.indices["page_table"] = batch.indices["page_table"].T.contiguous().T
    batch.verify()


@pytest.mark.parametrize("table", ["dense", "csr"])
def test_page_ids_are_read_at_run_time(device, table):
    batch = Batch(device, *MIXED, table=table)
    ids = batch.indices["page_table"]
    true_ids, expected = ids.clone(), batch.expected()
    ids.fill_(-1)
    attn = batch.planned()
    batch.run(attn, page_table=true_ids).check(expected)
    ids.copy_(true_ids)
    batch.run(attn).check(expected)


# Margins of 8 keep 16-byte alignment. The others break it, in the address or in the strides.
@pytest.mark.parametrize("margins", [(8, 16), (1, 7), (0, 3)], ids=str)
@pytest.mark.parametrize("which", ["q", "kv", "out"])
@pytest.mark.parametrize("dim", [128, 40])
def test_windows_of_wider_buffers(device, which, margins, dim):
    batch = Batch(device, [1, 40, 2, 1], [1500, 140, 17, 0], dim=dim, rows=46)
    if which == "q":
        batch.q = inside(batch.q, *margins, torch.nan)[0]
    if which == "kv":
        batch.kv = [inside(side, *margins, torch.nan)[0] for side in batch.kv]
    out = buffer = torch.full_like(batch.q, torch.nan)
    if which == "out":
        out, buffer = inside(out, *margins, 123.0)
    lse_buffer = torch.full((len(out), batch.heads[0] + 1), 123.0, device=device)
    batch.planned().run(batch.q, batch.kv, out=out, lse=lse_buffer[:, 1:])
    batch.expected().check(out, lse_buffer[:, 1:])
    assert (buffer == 123).sum() == buffer.numel() - out.numel()
    assert (lse_buffer[:, 0] == 123).all()


def test_q_and_out_with_heads_outermost(device):
    batch = Batch(device, *MIXED)
    batch.q = batch.q.transpose(0, 1).contiguous().transpose(0, 1)
    out = torch.full_like(batch.q, torch.nan)
    batch.expected().check(batch.planned().run(batch.q, batch.kv, out=out))


def test_inputs_broadcast_over_heads(device):
    batch = Batch(device, *MIXED)

    def first_head(tensor):
        return tensor[..., :1, :].expand_as(tensor)

    batch.q, batch.keys, batch.values = map(first_head, (batch.q, batch.keys, batch.values))
    batch.kv = tuple(map(first_head, batch.kv))
    batch.verify()


@pytest.mark.parametrize(("page_size", "kv_lens"), [(16, [200, 300, 90]), (None, [2, 40, 1])])
def test_offsets_beyond_32_bits(device, page_size, kv_lens):
    batch = Batch(device, [1, 40, 1], kv_lens, page_size=page_size)
    # 6 GiB of addresses. Rows from 32 on lie beyond 2^31 elements, and few bytes are touched.
    arena = torch.empty(48, 1 << 26, dtype=batch.q.dtype, device=device)

    def spread(tensor, lane):
        window = arena[: len(tensor), lane << 16 :][:, : tensor[0].numel()]
        return window.view(tensor.shape).copy_(tensor)

    q, k, v = (spread(tensor, lane) for lane, tensor in enumerate((batch.q, *batch.kv)))
    out = spread(torch.full_like(batch.q, torch.nan), 3)
    batch.expected().check(batch.planned().run(q, (k, v), out=out))
