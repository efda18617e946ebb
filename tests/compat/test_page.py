"""flashinfer.page."""

import pytest
import torch

import flashinfer
from kv_cache.pool import Pool


@pytest.mark.parametrize(("layout", "joint"), [("NHD", True), ("HND", False)])
def test_from_a_page_table_to_a_filled_cache(device, layout, joint):
    pool = Pool(device, (1, 0, 19, 5), (33, 7, 19, 16), page_size=4, layout=layout, joint=joint)
    table = pool.places("csr")
    last = torch.tensor([1, 3, 3, 4], dtype=torch.int32, device=device)
    indptr = torch.tensor([0, 1, 1, 20, 25], dtype=torch.int32, device=device)

    lens = flashinfer.get_seq_lens(table["kv_indptr"], last, 4)
    assert lens.tolist() == [33, 7, 19, 16]
    batch_indices, positions = flashinfer.get_batch_indices_positions(indptr, lens, nnz=25)
    flashinfer.page.append_paged_kv_cache(
        append_key=pool.k,
        append_value=pool.v,
        batch_indices=batch_indices,
        positions=positions,
        paged_kv_cache=pool.cache,
        kv_indices=table["page_table"],
        kv_indptr=table["kv_indptr"],
        kv_last_page_len=last,
        kv_layout=layout,
    )
    pool.check()


def test_positions_into_given_tensors(device):
    indptr, lens = torch.tensor([0, 2], device=device), torch.tensor([5], device=device)
    out = torch.full((2, 3), 77, dtype=torch.int32, device=device)
    flashinfer.get_batch_indices_positions(indptr, lens, 3, out[0], out[1])
    assert out.tolist() == [[0, 0, -1], [3, 4, 0]]
