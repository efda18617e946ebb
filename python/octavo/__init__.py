"""Octavo: kernels for LLM serving, on Hopper GPUs and CPUs."""

from ._runtime import check as check

__version__ = "0.1.0"
