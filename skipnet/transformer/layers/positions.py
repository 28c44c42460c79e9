"""Rotary embeddings with their scaling rules, and ALiBi."""

import math
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from pydantic import PositiveFloat

from skipnet.transformer.architecture import Rotary
from skipnet.transformer.config_file import ConfigFile

type CosSin = tuple[Float[Array, "rows tokens half_head"], Float[Array, "rows tokens half_head"]]
_Scaling = Literal["default", "dynamic", "linear", "llama3", "yarn"]


def read_rotary(config: ConfigFile, head_width: int, window: int) -> Rotary:
    """Accepts the spellings of both transformers 4 and 5."""
    values = config.get("rope_scaling", dict, {}) | config.get("rope_parameters", dict, {})
    rope = ConfigFile(values, f"{config.source}: RoPE")
    base = rope.get("rope_theta", PositiveFloat, config.get("rope_theta", PositiveFloat, 1e4))
    scaling = rope.get("rope_type", _Scaling, rope.get("type", _Scaling, "default"))
    config.expect("rope_interleaved", False)
    pairs = np.arange(head_width // 2)
    frequencies = base ** (-2 * pairs / head_width)
    factor = 1.0 if scaling == "default" else rope.get("factor", PositiveFloat)

    # Every rule slows a share of each frequency by `factor`. "dynamic" starts past the window.
    slowed: np.ndarray | float = float(scaling == "linear")
    gain = 1.0
    if scaling in ("llama3", "yarn"):
        trained = rope.size("original_max_position_embeddings", window)
    if scaling == "llama3":
        low, high = (rope.get(f"{end}_freq_factor", PositiveFloat) for end in ("low", "high"))
        slowed = np.interp(trained * frequencies / (2 * np.pi), [low, high], [1, 0])
    elif scaling == "yarn":
        turns = np.array([rope.get("beta_fast", float, 32), rope.get("beta_slow", float, 1)])
        first, last = head_width / 2 * np.log(trained / (2 * np.pi * turns)) / np.log(base)
        ramp = [max(math.floor(first), 0), min(math.ceil(last), head_width - 1)]
        slowed = np.interp(pairs, ramp, [0, 1])
        gain = rope.get("attention_factor", PositiveFloat, 1 + 0.1 * math.log(max(factor, 1)))
    rope.finish()
    return Rotary(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), gain)


def rope_at(rotary: Rotary, positions: Int[Array, "rows tokens"]) -> CosSin:
    """The cosines and sines by which RoPE rotates the queries and keys at these positions."""
    angles = positions[..., None] * np.array(rotary.frequencies, np.float32)
    return rotary.gain * jnp.cos(angles), rotary.gain * jnp.sin(angles)


def rotate(x: Float[Array, "rows heads ... tokens head"], rope: CosSin) -> Array:
    cos, sin = (jnp.expand_dims(part, range(1, x.ndim - 2)) for part in rope)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def alibi(heads: int, key_positions: Int[Array, "rows keys"]) -> Float[Array, "rows heads keys"]:
    """Falcon's form of the bias. It was trained with these roundings to bfloat16."""
    whole = 2 ** int(math.log2(heads))
    steps = np.concatenate([np.arange(1, whole + 1), np.arange(heads - whole) + 0.5])
    rounded = partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=7)
    slopes = rounded(np.exp2(-8 * steps / whole).astype(np.float32))
    return rounded(slopes[:, None] * rounded(key_positions.astype(jnp.float32))[:, None])
