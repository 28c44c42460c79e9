"""Small networks and contractions whose layouts can be chosen."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, nn

from tpu_perf.tuning.measuring.suite import program


def _conv(
    x: Array,
    kernel: Array,
    stride: int = 1,
    order: tuple[str, str, str] = ("NHWC", "HWIO", "NHWC"),
    **options: Any,
) -> Array:
    strides = [stride] * (x.ndim - 2)
    return lax.conv_general_dilated(x, kernel, strides, "SAME", dimension_numbers=order, **options)


def _attend(q: Array, k: Array, v: Array) -> Array:
    return jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v)


@program((512, 256), (256, 384), (384, 384), (384, 96))
def perceptron(x: Array, first: Array, second: Array, third: Array) -> Array:
    return nn.relu(nn.relu(x @ first) @ second) @ third


@program((8, 96, 128), (128, 352), (128, 352), (352, 128))
def gated_mlp(x: Array, gate: Array, up: Array, down: Array) -> Array:
    return x + (nn.silu(x @ gate) * (x @ up)) @ down


@program((4, 128, 128), (128, 4, 32), (128, 4, 32), (128, 4, 32), (4, 32, 128))
def self_attention(x: Array, q: Array, k: Array, v: Array, out: Array) -> Array:
    mixed = _attend(*(jnp.einsum("bte,ehd->bthd", x, weight) for weight in (q, k, v)))
    return jnp.einsum("bthd,hde->bte", mixed, out)


@program((2, 4, 128, 4, 32), (2, 256, 4, 32), (2, 256, 4, 32))
def grouped_attention(q: Array, k: Array, v: Array) -> Array:
    return jnp.einsum("bghqk,bkhd->bqghd", nn.softmax(jnp.einsum("bgqhd,bkhd->bghqk", q, k)), v)


@program((8, 16, 4, 32), (8, 400, 96), (96, 4, 32), (96, 4, 32))
def cross_attention(q: Array, memory: Array, k: Array, v: Array) -> Array:
    return _attend(q, *(jnp.einsum("bte,ehd->bthd", memory, weight) for weight in (k, v)))


@program((4, 512, 4, 32), (4, 512, 4, 32), (4, 512, 4, 48), (4, 48, 64))
def linear_attention(q: Array, k: Array, v: Array, out: Array) -> Array:
    state = jnp.einsum("bthd,bthe->bhde", nn.elu(k) + 1, v)
    return jnp.einsum("bthe,heo->bto", jnp.einsum("bthd,bhde->bthe", nn.elu(q) + 1, state), out)


@program((8, 100, 96), (100, 64), (64, 100), (96, 192), (192, 96))
def mixer(x: Array, across: Array, back: Array, up: Array, down: Array) -> Array:
    x += jnp.einsum("bmc,mt->btc", nn.gelu(jnp.einsum("btc,tm->bmc", x, across)), back)
    return x + nn.gelu(x @ up) @ down


@program((512, 96), (96, 8), (8, 96, 64), (8, 64, 96))
def experts(x: Array, router: Array, up: Array, down: Array) -> Array:
    hidden = nn.relu(jnp.einsum("td,edh->eth", x, up))
    return jnp.einsum(
        "te,etd->td", nn.softmax(x @ router), jnp.einsum("eth,ehd->etd", hidden, down)
    )


@program((16, 64, 192), (192, 192), (192, 8), (8, 192))
def low_rank_adapter(x: Array, weight: Array, down: Array, up: Array) -> Array:
    return jnp.tanh(x @ weight + x @ down @ up)


@program((256, 192), (256, 160), (192, 640), (160, 640), (160, 50))
def lstm_cell(x: Array, state: Array, from_input: Array, from_state: Array, out: Array) -> Array:
    keep, write, read, new = jnp.split(x @ from_input + state @ from_state, 4, axis=1)
    return nn.sigmoid(read) * jnp.tanh(nn.sigmoid(keep) * state + nn.sigmoid(write) * new) @ out


@program((600, 600), (600, 48), (48, 64), (64, 24))
def graph_convolution(adjacency: Array, x: Array, first: Array, second: Array) -> Array:
    return adjacency @ (nn.relu(adjacency @ (x @ first)) @ second)


@program((96, 80, 64), (96, 40), (80, 32), (64, 48))
def tucker(core: Array, first: Array, second: Array, third: Array) -> Array:
    core = jnp.einsum("ijk,ia->ajk", core, first)
    return jnp.einsum("abk,kc->abc", jnp.einsum("ajk,jb->abk", core, second), third)


@program((80, 80, 32), (32, 24), (32, 24), (24, 32))
def triangle_update(pairs: Array, left: Array, right: Array, out: Array) -> Array:
    return jnp.einsum("ikc,jkc->ijc", nn.sigmoid(pairs @ left), pairs @ right) @ out


@program((384, 64), (384, 48), (64, 24, 48), (24, 10))
def bilinear(x: Array, y: Array, weight: Array, out: Array) -> Array:
    return jnp.tanh(jnp.einsum("bol,bl->bo", jnp.einsum("bk,kol->bol", x, weight), y)) @ out


@program((384, 160), (160, 256), (256, 64))
def mlp_gradient(x: Array, first: Array, second: Array) -> tuple[Array, Array]:
    return jax.grad(lambda a, b: jnp.square(jnp.tanh(x @ a) @ b).mean(), (0, 1))(first, second)


@program((16, 96, 96), (16, 96, 40))
def orthogonalise(matrices: Array, vectors: Array) -> Array:
    for _ in range(2):
        matrices = 1.5 * matrices - matrices @ matrices.mT @ matrices / 64
    return matrices @ vectors


@program((4, 32, 32, 8), (3, 3, 8, 24), (3, 3, 24, 32), (3, 3, 32, 48))
def convolutions(x: Array, first: Array, second: Array, third: Array) -> Array:
    return _conv(nn.relu(_conv(nn.relu(_conv(x, first)), second, 2)), third)


@program((4, 24, 28, 28), (24, 24, 3, 3), (24, 24, 3, 3))
def channels_first_block(x: Array, first: Array, second: Array) -> Array:
    order = "NCHW", "OIHW", "NCHW"
    return nn.relu(x + _conv(nn.relu(_conv(x, first, order=order)), second, order=order))


@program((4, 20, 20, 128), (1, 1, 128, 32), (3, 3, 32, 32), (1, 1, 32, 128))
def bottleneck(x: Array, narrow: Array, spatial: Array, widen: Array) -> Array:
    return nn.relu(x + _conv(nn.relu(_conv(nn.relu(_conv(x, narrow)), spatial)), widen))


@program((2, 28, 28, 24), (24, 64), (3, 3, 1, 64), (64, 24))
def inverted_residual(x: Array, widen: Array, depthwise: Array, narrow: Array) -> Array:
    return x + nn.relu6(_conv(nn.relu6(x @ widen), depthwise, feature_group_count=64)) @ narrow


@program((4, 1024, 32), (2, 32, 32), (2, 32, 32), (32, 32))
def wavenet(x: Array, signal: Array, gate: Array, out: Array) -> Array:
    options: dict[str, Any] = {"order": ("NWC", "WIO", "NWC"), "rhs_dilation": [4]}
    return x + jnp.tanh(_conv(x, signal, **options)) * nn.sigmoid(_conv(x, gate, **options)) @ out


@program((2, 40, 40, 16), (3, 3, 16, 32), (3, 3, 32, 16), (3, 3, 32, 8))
def unet(x: Array, down: Array, up: Array, merge: Array) -> Array:
    coarse = _conv(nn.relu(_conv(x, down, 2)), up)
    return _conv(jnp.concatenate([x, coarse.repeat(2, 1).repeat(2, 2)], axis=3), merge)


@program((1, 12, 20, 20, 8), (3, 3, 3, 8, 16), (1, 3, 3, 16, 16))
def volume(x: Array, first: Array, second: Array) -> Array:
    order = "NDHWC", "DHWIO", "NDHWC"
    return _conv(nn.relu(_conv(x, first, order=order)), second, order=order)


@program((8, 96, 96, 3), (8, 8, 3, 96), (96, 128), (128, 10))
def patches(images: Array, embedding: Array, hidden: Array, out: Array) -> Array:
    return nn.gelu(_conv(images, embedding, 8) @ hidden).mean((1, 2)) @ out
