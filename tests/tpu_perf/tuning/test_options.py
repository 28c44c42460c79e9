"""What can be chosen beside block sizes, and how candidates are timed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from runkit.errors import UserError
from tpu_perf.api import autotune
from tpu_perf.tuning import tuner
from tpu_perf.tuning.measuring import timing
from tpu_perf.tuning.measuring.spaces import space_of

pytestmark = pytest.mark.usefixtures("float32_matmuls")
X = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float32) / 8
POLICIES = [jax.checkpoint_policies.nothing_saveable, jax.checkpoint_policies.everything_saveable]


def gradient(w, *, policy, dtype=jnp.float32, unroll=False):
    layer = jax.checkpoint(
        lambda x, _: (jnp.sin(jnp.tanh(x @ w.astype(dtype))), None), policy=policy
    )
    return jax.grad(lambda x: jax.lax.scan(layer, x, length=8, unroll=unroll)[0].sum())(w)


def test_options_of_any_kind_are_tuned_cached_and_printed(clock):
    clock.cost = lambda config: 0.5 if config and config["policy"] is POLICIES[1] else 1.0
    options = {"policy": POLICIES, "dtype": [jnp.float32, jnp.bfloat16], "unroll": [False, True]}

    def where(w, *, unroll, **_):
        return not unroll

    tuned, again = (autotune(gradient, X, options=options, where=where) for _ in range(2))
    assert tuned.config == {"policy": POLICIES[1], "dtype": jnp.float32, "unroll": False}
    assert (tuned.measurements, again.cached, again.config) == (4, True, tuned.config)
    head, _, fastest, default, *rejected = (" ".join(x.split()) for x in str(tuned).splitlines())
    assert head.endswith("2.00x the default (4 measurements)")
    assert (
        fastest == "policy=everything_saveable, dtype=float32, unroll=False 500 500 to 500 chosen"
    )
    assert default.endswith("1000 1000 to 1000 default")
    assert [("bfloat16" in row, "outputs differ" in row) for row in rejected] == [(True, True)] * 2


def test_a_candidate_over_the_memory_cap_never_runs(clock, monkeypatch):
    compiled = (jax.jit(lambda w, p=p: gradient(w, policy=p)).lower(X).compile() for p in POLICIES)
    least, most = (own.memory_analysis().temp_size_in_bytes + 2 * X.nbytes for own in compiled)
    ran, run = set(), timing.Executable.run
    monkeypatch.setattr(timing.Executable, "run", lambda self: ran.add(self.memory) or run(self))
    tuned = autotune(gradient, X, options={"policy": POLICIES}, memory=most - 1)
    assert ran == {least} and f"needs {most:,} bytes" in tuned.rejected[0]["cause"]
    with pytest.raises(UserError, match="the default needs"):
        autotune(gradient, X, options={"policy": POLICIES}, memory=least - 1)


def test_compiler_options_reach_xla_and_stay_out_of_an_outer_jit(clock):
    clock.cost = lambda config: 0.5 if config else 1.0
    flags = {"xla_embed_ir_in_executable": [True], "xla_no_such_option": [1]}
    tuned = autotune(jnp.sin, X, compiler_options=flags, cache=False)
    assert tuned.config == {"xla_embed_ir_in_executable": True, "xla_no_such_option": None}
    assert ["xla_no_such_option" in own["cause"] for own in tuned.rejected] == [True, True]
    decorated = autotune(compiler_options=flags, cache=False)(jnp.sin)
    for function in (tuned, jax.jit(tuned), decorated, jax.jit(decorated)):
        np.testing.assert_allclose(function(X), np.sin(X), atol=1e-6)
    assert len(decorated.tuned) == 1


def test_a_winner_by_one_lucky_pair_of_rounds_is_not_kept(monkeypatch):
    def lucky(calls, rounds):
        seconds = np.tile([1.0, 1.1][: len(calls)], (rounds, 1))
        seconds[:2, -1] = 0.9
        return seconds

    monkeypatch.setattr(tuner, "time_interleaved", lucky)
    assert autotune(lambda x, block: x, X, tiles={"block": [1, 2]}, cache=False).config == {
        "block": 1
    }


def test_an_accelerator_times_many_calls_in_one_program(monkeypatch):
    monkeypatch.setenv("RUNKIT_BACKEND", "accelerator")
    monkeypatch.setattr(timing, "LOOP_SECONDS", 1e9)
    monkeypatch.setattr(timing, "MAX_REPEATS", 7)
    calls = []

    def counted(x, key, *, block):
        return jax.pure_callback(lambda x: calls.append(block) or x, jax.typeof(x), x), key

    space = space_of(counted, [X, jax.random.key(0)], {"block": [1, 2]})
    call = timing.Harness(space).call(np.array([1]))
    calls.clear()
    call.seconds()
    assert calls == [2] * 7  # A pure callback is hoisted or dropped like any other op.


def test_compiling_ahead_changes_no_step_of_the_search(clock, monkeypatch):
    def search():
        tuned = autotune(lambda x, block: x[: 64 // block * block], X, tiles=tiles, cache=False)
        return tuned.config, tuned.rejected, tuned.timings

    tiles, prepared, prepare = {"block": [1, 2, 3, 4, 8]}, [], timing.Harness.prepare
    monkeypatch.setattr(timing.Harness, "prepare", lambda *x: prepared.append(prepare(*x)))
    monkeypatch.setattr(timing, "COMPILES_AHEAD", set())
    plain = search()
    monkeypatch.setattr(timing, "COMPILES_AHEAD", {jax.default_backend()})
    assert not prepared and search() == plain and prepared
