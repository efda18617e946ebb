"""Works out small references on the CPU.

A reference takes hundreds of launches. Under compute-sanitizer, on a GPU that several workers
share, each of them takes milliseconds.
"""

import dataclasses

import torch

# About a tenth of a second on one core.
MOST_MULTIPLIES = 1 << 28
# What widening and copying one element costs, in multiplies.
PER_ELEMENT = 20


def moved(value, device):
    """`value`, with every tensor in it on `device`."""
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, list | tuple):
        return type(value)(moved(item, device) for item in value)
    if isinstance(value, dict):
        return {name: moved(item, device) for name, item in value.items()}
    if dataclasses.is_dataclass(value):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        return type(value)(**moved(fields, device))
    return value


def where_cheapest(reference, *args, multiplies, elements, **options):
    """Calls `reference`, whose results come back to the device of its first argument."""
    if multiplies + PER_ELEMENT * elements > MOST_MULTIPLIES:
        return reference(*args, **options)
    return moved(reference(*moved(args, "cpu"), **moved(options, "cpu")), args[0].device)
