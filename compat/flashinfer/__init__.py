"""FlashInfer's Python interface, served by Octavo. It maps arguments and holds no maths."""

from ._version import __version__ as __version__
