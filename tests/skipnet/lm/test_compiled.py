"""What XLA makes of a skipped layer. A `select` gives the same text, and saves no time."""

import re

import jax
import numpy as np
import pytest

from runkit import backend
from skipnet.lm.api import LanguageModel, Learned
from skipnet.lm.decoding import scheduler, step
from skipnet.lm.decoding.decode import decode
from tests.skipnet.tiny import SETTINGS, random_prompts, save_tiny, with_random_controllers

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="other compilers turn matmuls into library calls"
)
LAYERS, ROWS = 3, 2
# No other tensor has these widths, so a matmul's operands tell which weight it reads.
SIZES = {"hidden_size": 42, "head_dim": 6, "intermediate_size": 88, "num_hidden_layers": LAYERS}
QKV, OUT, UP, DOWN = 60, 36, 176, 88


def products(hlo):
    """The dimensions of each matmul, and whether the loop reaches it only through a conditional."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", hlo, re.M | re.S))
    shapes = dict(re.findall(r"(%\S+) = \w+\[([\d,]*)\]", hlo))

    def walk(name, guarded):
        for line in bodies[name].splitlines():
            if operands := re.search(r" dot\((.*?)\)", line):
                sizes = ",".join(shapes[x] for x in re.findall(r"%[\w.-]+", operands[1]))
                yield set(map(int, sizes.split(","))), guarded
            for callee in bodies.keys() & set(re.findall(r"%[\w.-]+", line)):
                yield from walk(callee, guarded or " conditional(" in line)

    return list(walk(re.search(r"^ENTRY (%\S+)", hlo, re.M)[1], False))


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    """Those with which `generate_many` calls the decoding loop."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SETTINGS, "llama", SETTINGS["llama"] | SIZES)
        save_tiny("llama", folder := tmp_path_factory.mktemp("model"))
        model, calls = with_random_controllers(LanguageModel.load(folder)).using(Learned()), []

        def record(*given):
            calls.append(jax.tree.map(np.array, given[:-1]) + given[-1:])
            return decode(*given)

        patch.setattr(scheduler, "decode", record)
        model.generate_many(random_prompts([5] * ROWS), max_new_tokens=3, ignore_end=True)
    return calls[0]


def block_products(arguments):
    """Whether each matmul of the blocks is guarded, at the optimisation level that users get."""
    options = {**backend.current().decoding_options, "xla_backend_optimization_level": 3}
    loop = decode.jitted().__wrapped__
    hlo = jax.jit(lambda *given: loop(*given), static_argnums=6).lower(*arguments)
    hlo = hlo.compile(options).as_text()
    return [guarded for sizes, guarded in products(hlo) if sizes & {QKV, OUT, UP, DOWN}]


def test_every_matmul_of_a_block_is_inside_a_conditional(arguments):
    assert block_products(arguments) == [True] * 4 * LAYERS


def test_that_check_notices_a_select(arguments, monkeypatch):
    def select(predicate, first, second, *operands):
        both = first(*operands), second(*operands)
        return jax.tree.map(lambda a, b: jax.numpy.where(predicate, a, b), *both)

    monkeypatch.setattr(jax.lax, "cond", select)
    # A function of its own, since JAX keeps the trace of the module's.
    layer = step._apply_layer.jitted().__wrapped__
    monkeypatch.setattr(step, "_apply_layer", lambda *given: layer(*given))
    assert block_products(arguments) == [False] * 4 * LAYERS
