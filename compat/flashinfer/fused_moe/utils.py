"""What engines call on their way to the tuner."""

from __future__ import annotations


def get_hybrid_num_tokens_buckets(max_num_tokens: int, min_num_tokens: int = 1) -> tuple[int, ...]:
    """The batch sizes that the tuner times: the powers of two in the range, and its end."""
    powers = (1 << shift for shift in range(max_num_tokens.bit_length()))
    return (*(size for size in powers if min_num_tokens <= size < max_num_tokens), max_num_tokens)
