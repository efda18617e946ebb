"""What the tests of bad arguments to products and MoE share."""

import re

import pytest
import torch


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape).to(dtype)


def refuses(op, message):
    kind = TypeError if re.search("dtype|be a tensor|be an", message) else ValueError
    return pytest.raises(kind, match=re.escape(f"{op}: {message}"))
