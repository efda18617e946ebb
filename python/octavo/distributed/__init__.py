"""Steps that span the ranks of a torch.distributed group. `import octavo` does not load this."""

from ._merge import merge_ranks as merge_ranks
