"""Where ktransformers' fork of FlashInfer, and tools written for it, look for the version."""

from ._version import __version__ as __version__
