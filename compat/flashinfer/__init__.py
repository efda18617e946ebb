"""FlashInfer's Python interface, served by Octavo. It maps arguments and holds no maths."""

from ._version import __version__ as __version__
from .cascade import merge_state as merge_state
from .cascade import merge_state_in_place as merge_state_in_place
from .cascade import merge_states as merge_states
from .page import append_paged_kv_cache as append_paged_kv_cache
from .page import get_batch_indices_positions as get_batch_indices_positions
from .page import get_seq_lens as get_seq_lens
