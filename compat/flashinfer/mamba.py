"""Not implemented. TensorRT-LLM imports these names whatever the model."""

from ._missing import MAMBA, not_implemented

checkpointing_ssu = not_implemented("checkpointing_ssu", MAMBA)
selective_state_update = not_implemented("selective_state_update", MAMBA)
