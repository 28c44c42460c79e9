"""A tuned function gives what the user's function gives."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from jax.experimental.pallas import tpu

from runkit.errors import UserError
from tpu_perf.api import autotune
from tpu_perf.tuning.measuring.correctness.precision import run_in_precision
from tpu_perf.tuning.measuring.spaces import space_of

pytestmark = pytest.mark.usefixtures("clock")
ONES = np.ones((2000, 4), np.float32)
NORMAL = np.random.default_rng(0).standard_normal((2000, 4)).astype(np.float32)


def blocks_of(x, block):
    """It drops the remainder."""
    return x[: len(x) // block * block].reshape(-1, block, x.shape[1])


def summed(x, *, block):
    return blocks_of(x, block).sum((0, 1))


def looped(x, *, block):
    """In bfloat16, a total of ones stops at 256."""
    return jax.lax.scan(lambda total, b: (total + b.sum(0), None), x[0] * 0, blocks_of(x, block))[0]


def in_a_kernel(x, *, block):
    def kernel(source, total):
        total[...] = jnp.where(pallas.program_id(0), total[...], 0) + source[...].sum(0)

    spec = pallas.BlockSpec((block, 4), lambda index: (index, 0))
    options = {"grid": (len(x) // block,), "in_specs": [spec], "interpret": True}
    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct((4,), x.dtype), **options)(x)


def tune(function, *arguments, blocks, **options):
    tuned = autotune(function, *arguments, tiles={"block": blocks}, cache=False, **options)
    return tuned, sorted(record["config"]["block"] for record in tuned.rejected)


@jax.tree_util.register_pytree_node_class
class Batch:
    """Two are never equal."""

    def __init__(self, rows):
        self.rows = rows

    def tree_flatten(self):
        return [self.rows], None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def test_the_answer_is_used_only_on_the_shapes_that_were_checked():
    tuned, _ = tune(
        lambda batch, block: summed(batch.rows, block=block), Batch(ONES), blocks=[1, 500]
    )
    assert "4,500,4" in str(jax.make_jaxpr(tuned.function)(Batch(ONES)))
    for rows in (2000, 2300):
        np.testing.assert_array_equal(tuned(Batch(np.ones((rows, 4), np.float32))), rows)


@pytest.mark.parametrize("function", [summed, looped, in_a_kernel])
def test_dropped_rows_are_not_taken_for_bfloat16_rounding(function):
    # Blocks of 666 drop two rows, and 1,998 rounds to 2,000.
    tuned, rejected = tune(function, jnp.asarray(ONES, jnp.bfloat16), blocks=[1, 500, 620, 666])
    assert (tuned.config, rejected) == ({"block": 500}, [620, 666])


def test_a_kernel_for_other_hardware_is_widened_with_its_scratch_branches_and_loops():
    def kernel(rows, source, target, total):
        @pallas.when(pallas.program_id(0) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        @pallas.loop(0, rows[0])
        def _(row):
            total[...] += source[row]

        target[...] = total[...]

    x = jnp.asarray(ONES, jnp.bfloat16)
    blocks = [pallas.BlockSpec((500, 4), lambda index, _: (index, 0))], pallas.BlockSpec()
    grid = tpu.PrefetchScalarGridSpec(1, (4,), *blocks, [tpu.VMEM((4,), x.dtype)])
    call = pallas.pallas_call(kernel, jax.ShapeDtypeStruct((4,), x.dtype), grid_spec=grid)
    arguments = jnp.array([499]), x
    [total] = run_in_precision(jax.make_jaxpr(call)(*arguments), arguments, np.float64)
    np.testing.assert_array_equal(total, np.full(4, 1996.0), strict=True)


@pytest.mark.parametrize("backend", ["gpu", "tpu"])
def test_float32_is_held_as_closely_off_the_cpu(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    assert tune(looped, NORMAL + 1, blocks=[1, 500, 666])[1] == [666]


def test_a_candidate_may_round_otherwise_but_not_far_worse():
    def mean(x, *, block):
        if block == 1000:
            x = jax.lax.optimization_barrier(x.astype(jnp.bfloat16)).astype(x.dtype)
        return (blocks_of(x, block).sum(1) * (1 / block)).mean(0)

    assert tune(mean, NORMAL, blocks=[1, 500, 1000])[1] == [1000]
    assert tune(mean, jnp.asarray(NORMAL + 1, jnp.bfloat16), blocks=[1, 500])[1] == []


def test_with_no_float64_run_only_matching_outputs_pass(monkeypatch):
    monkeypatch.setattr("tpu_perf.tuning.measuring.correctness.outputs.run_in_precision", None)
    tuned, _ = tune(summed, jnp.asarray(ONES, jnp.bfloat16), blocks=[1, 500, 620])
    assert tuned.config == {"block": 500} and "give a tolerance" in tuned.rejected[0]["cause"]


def test_a_tolerance_replaces_the_defaults_own_error():
    assert tune(summed, ONES, blocks=[1, 620, 666], tolerance=0.01)[1] == [620]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, block: jnp.log(-summed(x, block=block)), "output is all NaN"),
        (lambda x, block: {"step": x[0], "loss": summed(x, block=block) / 0}, r"\['loss'\] is all"),
        (lambda x, block: summed(0 * x, block=block), "every output is zero"),
    ],
)
def test_outputs_that_any_candidate_would_match_are_refused(function, message):
    with pytest.raises(UserError, match=message):
        tune(function, ONES, blocks=[1, 620])


def test_noise_and_keys_among_the_outputs_reject_only_wrong_candidates():
    def step(x, key, *, block):
        def of_block(total, rows):
            # A softmax ignores a shift, so this is zero but for rounding.
            gradient = jax.grad(lambda shift: (jax.nn.softmax(rows + shift) * rows).sum())(0.0)
            return total + gradient, None

        noise = jax.lax.scan(of_block, 0.0, blocks_of(x, block))[0]
        return summed(x, block=block), noise, jax.random.fold_in(key, block == 1000)

    tuned, rejected = tune(step, NORMAL, key := jax.random.key(0), blocks=[1, 500, 620, 1000])
    assert (tuned.config, rejected) == ({"block": 500}, [620, 1000])
    assert tuned(NORMAL, key)[2] == jax.random.fold_in(key, 0)


@pytest.mark.parametrize("tiles", [{"block": [1, 500]}, None])
def test_donated_arguments_stay_donated_and_the_examples_survive(tiles):
    @partial(jax.jit, donate_argnums=0, static_argnames="block")
    def step(state, x, block=1):
        return state + summed(x @ x[:4], block=block)

    example, x = jnp.ones(4), jnp.asarray(ONES)
    tuned = autotune(step, example, x, tiles=tiles, measurements=2, cache=False)
    assert tuned.speed_up > 1 and not example.is_deleted()
    for rows in (x, x[:10]):
        np.testing.assert_array_equal(tuned(state := jnp.ones(4), rows), 1 + 4 * len(rows))
        assert state.is_deleted() and not rows.is_deleted()


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_a_derivative_rule_that_was_never_checked_keeps_the_default_sizes(mode):
    def squared(x, *, block):
        if mode == "reverse":
            function = jax.custom_vjp(jnp.square)
            function.defvjp(lambda x: (x * x, x), lambda x, back: (2 * x * back * block,))
        else:
            function = jax.custom_jvp(lambda x: x * x)
            function.defjvps(lambda tangent, _, x: 2 * x * tangent * block)
        return function(x).sum()

    tuned = space_of(squared, [ONES], {"block": [1, 2]}).compiled(np.array([1]))
    np.testing.assert_array_equal(jax.grad(tuned)(ONES), 2)
