"""Twelve blocked programs that were written after the tuner was frozen.

Large blocks cost them something: wasted arithmetic, or intermediates that outgrow a cache.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from scipy.linalg import hadamard

from tpu_perf.tuning.measuring.suite import program
from tpu_perf.tuning.measuring.suite.blocking import divisors, folded, in_blocks, mapped

WINDOW = 32


def with_history(x, size, before):
    """Blocks of rows, each after the rows that come before it."""
    starts = np.arange(0, len(x), size)
    padded = jnp.pad(x, [(before, 0)] + [(0, 0)] * (x.ndim - 1))
    return jax.vmap(lambda at: lax.dynamic_slice_in_dim(padded, at, before + size))(starts)


def lags(size, before):
    return before + jnp.arange(size)[:, None] - jnp.arange(before + size)


@program(*[(48, 384, 16)] * 3, heads=divisors(48), queries=divisors(384, 12))
def sliding_window_attention(q, k, v, *, heads, queries):
    lag = lags(queries, WINDOW)

    def block(q, k, v):
        return nn.softmax(q @ k.T, where=(lag >= 0) & (lag < WINDOW)) @ v

    def head(q, k, v):
        near = (with_history(x, queries, WINDOW) for x in (k, v))
        return jax.vmap(block)(*in_blocks(queries, q), *near).reshape(q.shape)

    return mapped(jax.vmap(head), heads, q, k, v)


@program((96, 720, 8), (96, 720), sequences=divisors(96), chunk=divisors(720, 24)[::2])
def gated_recurrence(x, gates, *, sequences, chunk):
    def step(state, block):
        x, decays = block[0], jnp.cumsum(-abs(block[1]) / 16)
        y = jnp.tril(jnp.exp(decays[:, None] - decays)) @ x + jnp.exp(decays)[:, None] * state
        return y[-1], y

    def sequence(x, gates):
        return lax.scan(step, jnp.zeros(8), in_blocks(chunk, x, gates))[1].reshape(x.shape)

    return mapped(jax.vmap(sequence), sequences, x, gates)


@program((192, 3072), (WINDOW + 1,), signals=divisors(192), samples=divisors(3072, 14))
def fir_filter(x, taps, *, signals, samples):
    lag = lags(samples, WINDOW)
    toeplitz = jnp.where((lag >= 0) & (lag <= WINDOW), taps[lag.clip(0, WINDOW)], 0)

    def block(x):
        return jnp.einsum("ij,bjs->sbi", toeplitz, with_history(x.T, samples, WINDOW)).reshape(
            x.shape
        )

    return mapped(block, signals, x)


@program(
    (256, 64),
    (512, 64),
    rows=[4, 16, 64, 128, 256],
    columns=[8, 32, 64, 128, 256, 512],
    depth=divisors(64, 5),
)
def manhattan_distances(x, y, *, rows, columns, depth):
    def tile(x, y):
        return folded(lambda a, b: abs(a[:, None] - b[:, :, None]).sum(0), depth, x.T, y.T)

    return mapped(lambda x: mapped(lambda y: tile(x, y), columns, y).T, rows, x)


@program(
    (192, 64),
    (384, 64),
    (64,),
    queries=[2, 6, 16, 48, 96, 192],
    keys=[8, 24, 64, 128, 384],
    width=divisors(64, 5),
)
def additive_attention(q, k, v, *, queries, keys, width):
    def tile(q, k):
        return folded(lambda q, k, v: jnp.tanh(q.T + k.T[:, None]) @ v, width, q.T, k.T, v)

    return mapped(lambda q: mapped(lambda k: tile(q, k), keys, k).T, queries, q)


@program(
    (1920, 8), (2880, 8), (2880,), rows=divisors(1920, 22)[::2], columns=divisors(2880, 33)[::3]
)
def sinkhorn_step(x, y, potentials, *, rows, columns):
    def block(x):
        def part(y, potentials):
            return nn.logsumexp(potentials + x @ y.T, axis=1)

        return folded(part, columns, y, potentials, combine=jnp.logaddexp, start=-1e9)

    return mapped(block, rows, x)


@program((1536, 256), rows=divisors(1536, 14), fused=divisors(24))
def heat_stencil(x, *, rows, fused):
    def step(x, _):
        return (x + jnp.roll(x, 1, 0) + jnp.roll(x, -1, 0) + jnp.roll(x, 1, 1)) / 4, None

    def sweep(x, _):
        padded = jnp.pad(x, [(fused, fused), (0, 0)], "wrap")

        def block(at):
            halo = lax.dynamic_slice_in_dim(padded, at, rows + 2 * fused)
            return lax.scan(step, halo, length=fused)[0][fused:-fused]

        return lax.map(block, np.arange(0, len(x), rows)).reshape(x.shape), None

    return lax.scan(sweep, x, length=24 // fused)[0]


@program(
    (96, 11520), rows=divisors(96), chunk=[8, 16, 32, 64, 128, 256, 480, 960, 1920, 3840, 11520]
)
def top_eight(x, *, rows, chunk):
    def block(x):
        return lax.top_k(lax.top_k(x.reshape(-1, chunk), 8)[0].reshape(rows, -1), 8)[0]

    return mapped(block, rows, x)


@program((768, 768), (192, 768), block=divisors(768, 12), systems=divisors(192))
def forward_substitution(a, b, *, block, systems):
    lower, starts = jnp.tril(a, -1) / 32 + jnp.eye(768), np.arange(0, 768, block)

    def solve(b):
        def step(x, own):
            rows, b, at = own
            diagonal = lax.dynamic_slice_in_dim(rows, at, block, axis=1)
            inverse = jnp.linalg.inv(diagonal)
            return lax.dynamic_update_slice_in_dim(x, inverse @ (b - rows @ x), at, 0), None

        return lax.scan(step, jnp.zeros_like(b.T), (*in_blocks(block, lower, b.T), starts))[0].T

    return mapped(solve, systems, b)


@program((360, 1024), rows=divisors(360, 24)[1::2], radix=divisors(1024, 11))
def walsh_hadamard(x, *, rows, radix):
    outer, inner = (hadamard(size, np.float32) for size in (1024 // radix, radix))
    return mapped(lambda x: (outer @ x.reshape(rows, -1, radix) @ inner).reshape(x.shape), rows, x)


@program((3072, 3), (768, 3), rays=divisors(3072, 12), spheres=divisors(768))
def ray_casting(directions, centres, *, rays, spheres):
    def hits(directions, centres):
        along = (directions[:, None] * centres).sum(2)
        missed = jnp.square(centres - along[..., None] * directions[:, None]).sum(2)
        return (along - jnp.sqrt(nn.relu(0.3 - missed) + 0.01)).min(1)

    def block(directions):
        return folded(lambda c: hits(directions, c), spheres, centres, combine=jnp.minimum, start=9)

    return mapped(block, rays, directions)


@program((2304, 2), (576, 2), (576, 3), pixels=divisors(2304, 12), splats=divisors(576, 14))
def alpha_compositing(points, centres, colours, *, pixels, splats):
    def block(points):
        def step(carried, own):
            opacity = jnp.exp(-40 * jnp.square(points[:, None] - own[0]).sum(2)) / 8
            through = carried[1][:, None] + opacity @ jnp.tri(splats).T
            return (carried[0] + opacity * jnp.exp(-through) @ own[1], through[:, -1]), None

        start = jnp.zeros((pixels, 3)), jnp.zeros(pixels)
        return lax.scan(step, start, in_blocks(splats, centres, colours))[0][0]

    return mapped(block, pixels, points)
