"""What engines ask of FlashInfer's compiler as they start. Octavo compiles nothing at run time."""

from . import core as core
from . import env as env
