"""Steps that span the ranks of a torch.distributed group. `import octavo` does not load this."""

from ._merge import merge_ranks as merge_ranks
from ._moe import expert_parallel_moe as expert_parallel_moe
from ._tuning import share_tuning as share_tuning
