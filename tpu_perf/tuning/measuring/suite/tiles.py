"""Blocked computations, each with at least 100 choices of its block sizes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, nn

from tpu_perf.tuning.measuring.suite import program
from tpu_perf.tuning.measuring.suite.blocking import divisors, folded, in_blocks, mapped


def _attend(q: Array, k: Array, v: Array, queries: int, keys: int) -> Array:
    def block(q: Array) -> Array:
        def part(k: Array, v: Array) -> tuple[Array, Array]:
            weights = jnp.exp(q @ k.T / 4)
            return weights @ v, weights.sum(1, keepdims=True)

        return jnp.divide(*folded(part, keys, k, v))

    return mapped(block, queries, q)


def _distances(x: Array, y: Array) -> Array:
    return (x * x).sum(1)[:, None] - 2 * x @ y.T + (y * y).sum(1)


@program(
    (512, 512), (512, 512), rows=divisors(512, 5), columns=divisors(512, 5), depth=divisors(512, 4)
)
def matmul(x: Array, y: Array, *, rows: int, columns: int, depth: int) -> Array:
    def tile(x: Array, y: Array) -> Array:
        return folded(lambda a, b: b.T @ a, depth, x.T, y.T)

    return mapped(lambda x: mapped(lambda y: tile(x, y), columns, y).T, rows, x)


@program((1536, 32), (1536, 32), (1536, 32), queries=divisors(1536), keys=divisors(1536))
def attention(q: Array, k: Array, v: Array, *, queries: int, keys: int) -> Array:
    return _attend(q, k, v, queries, keys)


@program(*[(8, 512, 16)] * 3, heads=divisors(8), queries=divisors(512, 5), keys=divisors(512, 5))
def attention_heads(q: Array, k: Array, v: Array, *, heads: int, queries: int, keys: int) -> Array:
    return mapped(jax.vmap(lambda q, k, v: _attend(q, k, v, queries, keys)), heads, q, k, v)


@program((768, 96), (1536, 96), (1536, 96), rows=divisors(768), hidden=divisors(1536))
def mlp(x: Array, up: Array, down: Array, *, rows: int, hidden: int) -> Array:
    return mapped(lambda x: folded(lambda a, b: nn.gelu(x @ a.T) @ b, hidden, up, down), rows, x)


@program((384, 128), *[(1152, 128)] * 3, rows=divisors(384), hidden=divisors(1152))
def gated_mlp(x: Array, gate: Array, up: Array, down: Array, *, rows: int, hidden: int) -> Array:
    def block(x: Array) -> Array:
        return folded(lambda g, u, d: nn.silu(x @ g.T) * (x @ u.T) @ d, hidden, gate, up, down)

    return mapped(block, rows, x)


@program((384, 48), (6144, 48), rows=divisors(384), words=divisors(6144))
def softmax_normaliser(x: Array, table: Array, *, rows: int, words: int) -> Array:
    return jnp.log(
        mapped(lambda x: folded(lambda t: jnp.exp(x @ t.T).sum(1), words, table), rows, x)
    )


@program((768, 24), (4608, 24), queries=divisors(768), points=divisors(4608))
def nearest_neighbour(x: Array, y: Array, *, queries: int, points: int) -> Array:
    def block(x: Array) -> Array:
        return folded(lambda y: _distances(x, y).min(1), points, y, combine=jnp.minimum, start=1e9)

    return mapped(block, queries, x)


@program((768, 3), pulled=divisors(768), pulling=divisors(768))
def gravity(bodies: Array, *, pulled: int, pulling: int) -> Array:
    def force(x: Array, y: Array) -> Array:
        gaps = y - x[:, None]
        return (gaps * lax.rsqrt((gaps * gaps).sum(2, keepdims=True) + 0.1) ** 3).sum(1)

    return mapped(lambda x: folded(lambda y: force(x, y), pulling, bodies), pulled, bodies)


@program((1920, 8), (1920, 4), rows=divisors(1920), columns=divisors(1920))
def kernel_product(x: Array, vectors: Array, *, rows: int, columns: int) -> Array:
    def block(own: Array) -> Array:
        return folded(lambda y, v: jnp.exp(-_distances(own, y)) @ v, columns, x, vectors)

    return mapped(block, rows, x)


@program((3072, 240), samples=divisors(3072), features=divisors(240))
def covariance(x: Array, *, samples: int, features: int) -> Array:
    return mapped(lambda own: folded(lambda a, b: a.T @ b, samples, own.T, x), features, x.T)


@program((48, 6, 6, 8), (48, 3, 3, 8), images=divisors(48), filters=divisors(48))
def convolution(x: Array, kernel: Array, *, images: int, filters: int) -> Array:
    def pooled(x: Array, kernel: Array) -> Array:
        order = "NHWC", "OHWI", "NHWC"
        y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=order)
        return nn.relu(y).mean((1, 2)).T

    return mapped(lambda x: mapped(lambda k: pooled(x, k), filters, kernel).T, images, x)


@program(*[(48, 384, 16)] * 3, heads=divisors(48), chunk=divisors(384))
def causal_linear_attention(q: Array, k: Array, v: Array, *, heads: int, chunk: int) -> Array:
    def step(state: Array, block: Any) -> tuple[Any, Any]:
        q, k, v = block
        return state + k.T @ v, q @ state + jnp.tril(q @ k.T) @ v

    def head(*arrays: Array) -> Array:
        return lax.scan(step, jnp.zeros((16, 16)), in_blocks(chunk, *arrays))[1].reshape(-1, 16)

    return mapped(jax.vmap(head), heads, q, k, v)


@program((768, 768), rows=divisors(768), chunk=divisors(768))
def prefix_sums(x: Array, *, rows: int, chunk: int) -> Array:
    def block(x: Array) -> Array:
        within = x.reshape(-1, chunk) @ jnp.tri(chunk).T
        totals = within[:, -1].reshape(rows, -1)
        return (within + (totals.cumsum(1) - totals).reshape(-1, 1)).reshape(rows, -1)

    return mapped(block, rows, x)


@program((1152, 1152), rows=divisors(1152), columns=divisors(1152))
def transposed_tanh(x: Array, *, rows: int, columns: int) -> Array:
    return mapped(lambda x: mapped(jnp.tanh, columns, x.T).T, rows, x.T)


@program((240, 240), rows=divisors(240), via=divisors(240))
def shortest_paths(lengths: Array, *, rows: int, via: int) -> Array:
    def block(x: Array) -> Array:
        def through(a: Array, b: Array) -> Array:
            return (a[:, :, None] + b[:, None]).min(0)

        return folded(through, via, x.T, lengths, combine=jnp.minimum, start=1e9)

    return mapped(block, rows, lengths)


@program((23040,), (192,), samples=divisors(23040), bins=divisors(192))
def histogram(x: Array, centres: Array, *, samples: int, bins: int) -> Array:
    def block(centres: Array) -> Array:
        return folded(lambda x: nn.relu(1 - 9 * abs(x - centres[:, None])).sum(1), samples, x)

    return mapped(block, bins, centres)


@program((480,), (1440,), (1440, 16), frequencies=divisors(480), samples=divisors(1440))
def uneven_fourier(
    rates: Array, times: Array, signals: Array, *, frequencies: int, samples: int
) -> Array:
    def block(rates: Array) -> Array:
        return folded(lambda t, x: jnp.cos(rates[:, None] * t) @ x, samples, times, signals)

    return mapped(block, frequencies, rates)


@program((768, 48), (4096, 64), bags=divisors(768), items=divisors(48))
def embedding_bags(keys: Array, table: Array, *, bags: int, items: int) -> Array:
    ids = (abs(keys) * 4096).astype(int) % 4096
    return mapped(lambda ids: folded(lambda i: table[i].sum(0), items, ids.T), bags, ids)


@program((1536, 192), (576, 192), rows=divisors(1536), outputs=divisors(576))
def norm_and_project(x: Array, weight: Array, *, rows: int, outputs: int) -> Array:
    return mapped(lambda x: mapped(lambda w: w @ nn.standardize(x).T, outputs, weight).T, rows, x)


@program((2304, 16), (96, 16), (96, 16), points=divisors(2304), components=divisors(96))
def mixture_density(
    x: Array, means: Array, scales: Array, *, points: int, components: int
) -> Array:
    def density(x: Array, means: Array, scales: Array) -> Array:
        return jnp.exp(-jnp.square((x[:, None] - means) * (1 + scales)).sum(2)).sum(1)

    return mapped(lambda x: folded(lambda *m: density(x, *m), components, means, scales), points, x)


@program((384, 8), (1536, 8), queries=divisors(384), codes=divisors(1536))
def hamming_search(x: Array, y: Array, *, queries: int, codes: int) -> Array:
    def nearest(x: Array, y: Array) -> Array:
        return lax.population_count(x.view(jnp.int32)[:, None] ^ y.view(jnp.int32)).sum(2).min(1)

    def block(x: Array) -> Array:
        return folded(lambda y: nearest(x, y), codes, y, combine=jnp.minimum, start=999)

    return mapped(block, queries, x)


@program((1440, 64), (1440, 64), (1440,), rows=divisors(1440), columns=divisors(1440))
def ranking_loss(x: Array, y: Array, labels: Array, *, rows: int, columns: int) -> Array:
    def block(x: Array, own: Array) -> Array:
        def part(y: Array, other: Array) -> Array:
            return (nn.relu(1 - x @ y.T) * (own[:, None] > other)).sum(1)

        return folded(part, columns, y, labels)

    return mapped(block, rows, x, labels)


@program((1920, 32), (384, 32), points=divisors(1920), centres=divisors(384))
def soft_k_means(x: Array, means: Array, *, points: int, centres: int) -> Array:
    def block(means: Array) -> Array:
        return folded(lambda x: 1 / (1 + _distances(means, x)) @ x, points, x)

    return mapped(block, centres, means)


@program((48, 768), (1536, 768), outputs=divisors(1536), depth=divisors(768))
def dequantised_product(x: Array, weight: Array, *, outputs: int, depth: int) -> Array:
    def block(integers: Array) -> Array:
        return folded(lambda w, x: w.T.astype(x.dtype) @ x, depth, integers.T, x.T)

    return mapped(block, outputs, (weight * 100).astype(jnp.int8))
