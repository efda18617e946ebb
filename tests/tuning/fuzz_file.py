"""The tuner's file under a coverage-guided fuzzer. Takes libFuzzer's flags, such as -runs=N.

Any bytes either load, are ignored with a warning, or are refused by name and change nothing. What
loads can be saved and loads again as the same.
"""

import copy
import inspect
import json
import random
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import atheris

import octavo
from octavo import _tuning, _tuning_file
from tuning.machine import VERSION_1, entries, pose

ODD_VALUES = [None, True, -1, 0, 1, 2, 3, 64.0, 0.5, 2**30, 2**31, 2**64, 1e308, float("nan")]
ODD_VALUES += ["", "\ud800", "default", [], {}, [[]], [{}]]

tally = Counter()


def places(value):
    """Each container within, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate(data, max_size, seed):
    """Half of the changes keep the text valid JSON, which changes of bytes seldom do."""
    draw = random.Random(seed)
    if draw.random() < 0.25:  # libFuzzer piles changes up, and few files load after several.
        data = VERSION_1.read_bytes()
    try:
        top = json.loads(data)
        found = list(places(top))
    except (ValueError, RecursionError):
        found = []
    if not found or draw.random() < 0.5:
        return atheris.Mutate(data, max_size)
    (holder, key), (source, other) = draw.choices(found, k=2)
    if draw.random() < 0.2:
        del holder[key]
    elif isinstance(holder, list) and draw.random() < 0.5:
        holder.append(copy.deepcopy(holder[key]))
    else:
        holder[key] = copy.deepcopy(draw.choice([source[other], draw.choice(ODD_VALUES)]))
    return json.dumps(top).encode()[:max_size]


def try_bytes(data):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tuning.json")
        path.write_bytes(data)
        tally.update(tried=1, loaded=try_file(path))
    assert tally["tried"] != 2000 or tally["loaded"] >= 10, f"too few files load: {tally}"


def try_file(path):
    octavo.clear_tuning()
    try:
        is_loaded = octavo.load_tuning(path)
    except ValueError as error:
        assert str(error).startswith(f"tuning file {path}: "), error
        is_loaded = False
    loaded = entries()
    assert is_loaded or not loaded
    if is_loaded:
        octavo.save_tuning(path)
        octavo.clear_tuning()
        assert octavo.load_tuning(path) and entries() == loaded
    return is_loaded


def instrument(module):
    """Function by function: Atheris's import hook misses the modules of an editable install."""
    for _, function in inspect.getmembers(module, inspect.isfunction):
        if function.__code__.co_filename == module.__file__:
            atheris.instrument_func(function)


def main():
    instrument(_tuning)
    instrument(_tuning_file)
    pose(setattr)
    warnings.simplefilter("ignore", RuntimeWarning)
    flags = [sys.argv[0], f"-seed_inputs={VERSION_1}", "-verbosity=0", "-print_final_stats=1"]
    atheris.Setup(flags + sys.argv[1:], try_bytes, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
