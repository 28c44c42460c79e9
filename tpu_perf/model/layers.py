"""The layers that the layout and tile networks share."""

import jax
import jax.numpy as jnp
import jraph
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from tpu_perf.model.states import DIRECTIONS, Round
from tpu_perf.settings import ModelSettings

type States = Float[Array, "states width"]


def random_param(rng: np.random.Generator, shape: tuple[int, ...], scale: float) -> nnx.Param:
    """Drawn by NumPy, because compiling JAX's sampler takes longer than a small run."""
    return nnx.Param(rng.normal(0, scale, shape).astype(np.float32))


class Dense(nnx.Module):
    """A linear layer at the device's default precision, which on a TPU is bfloat16."""

    def __init__(
        self, inputs: int, outputs: int, settings: ModelSettings, rng: np.random.Generator
    ) -> None:
        self.kernel = random_param(rng, (inputs, outputs), inputs**-0.5)
        self.bias = random_param(rng, (outputs,), 0)
        self.dtype = settings.hidden_dtype

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        operands = x.astype(self.dtype), self.kernel[...].astype(self.dtype)
        return jnp.matmul(*operands, preferred_element_type=jnp.float32) + self.bias[...]


class Head(nnx.Module):
    """A feed-forward layer down to one number, in full float32: runtimes differ by 0.01%."""

    def __init__(self, width: int, rng: np.random.Generator) -> None:
        self.kernel = random_param(rng, (width, width), width**-0.5)
        self.bias = random_param(rng, (width,), 0)
        self.output = random_param(rng, (width,), 0.1 * width**-0.5)

    def __call__(self, x: States) -> Float[Array, " states"]:
        hidden = jnp.matmul(x, self.kernel[...], precision="highest") + self.bias[...]
        return jnp.matmul(jax.nn.silu(hidden), self.output[...], precision="highest")


def rms_norm(x: States) -> States:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-4)


def soft_exp(x: Array, power: int = 4) -> Array:
    """Like exp near 0, but with polynomial tails: a cost that falls to nothing can recover."""
    return jnp.exp(power * jnp.arcsinh(x / power))


class MessagePassing(nnx.Module):
    """One residual round, from the states before it to the states after it.

    Each direction has its own weights `W` and sums `a_ij W h_j` over a node's senders, where
        attention: a_ij = softmax_j LeakyReLU(a . [W h_i, W h_j])
        gcn:       a_ij = ((1 + d_i) (1 + d_j)) ** -0.5
        sage:      a_ij = 1 / the number of senders
    """

    def __init__(self, settings: ModelSettings, rng: np.random.Generator) -> None:
        width = settings.width
        self.kind = settings.layer
        self.message = Dense(width, DIRECTIONS * width, settings, rng)
        self.own = Dense(width, width, settings, rng)
        self.update = Dense(width, width, settings, rng)
        if self.kind == "attention":
            self.attention = random_param(rng, (2, DIRECTIONS, width), width**-0.5)

    def __call__(self, states: States, graph: Round) -> States:
        inputs = rms_norm(states)
        messages = self.message(inputs).reshape(len(states), DIRECTIONS, -1)
        slots = DIRECTIONS * len(graph.own)
        sent = messages.reshape(DIRECTIONS * len(states), -1)[graph.senders]
        weighted = sent * self._weights(messages, graph, slots)[:, None]
        received = jraph.segment_sum(weighted, graph.receivers, slots)
        received = received.reshape(len(graph.own), DIRECTIONS, -1)
        hidden = self.own(inputs)[graph.own] + received[:, 0] + received[:, 1]
        return states[graph.own] + self.update(jax.nn.silu(hidden))

    def _weights(
        self, messages: Float[Array, "states 2 width"], graph: Round, slots: int
    ) -> Float[Array, " edges"]:
        if self.kind == "gcn":
            return jnp.asarray(graph.gcn_weights)
        if self.kind == "sage":
            counts = jraph.segment_sum(jnp.ones(len(graph.senders)), graph.receivers, slots)
            return 1 / counts[graph.receivers]
        as_receiver, as_sender = (messages * self.attention[...][:, None]).sum(axis=-1)
        logits = as_receiver[graph.own].ravel()[graph.receivers] + as_sender.ravel()[graph.senders]
        return jraph.segment_softmax(jax.nn.leaky_relu(logits, 0.2), graph.receivers, slots)
