"""How far one model's outputs are from another's."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from skipnet.vision.model.network import Maps

TEMPERATURE = 2.0
"""Softens the logits, so that a confident answer still shows a change."""


def distillation_loss(teacher: ArrayLike, student: ArrayLike) -> Array:
    """T^2 KL(softmax(teacher / T), softmax(student / T)), as a mean over images."""
    target, found = (jax.nn.log_softmax(jnp.divide(x, TEMPERATURE)) for x in (teacher, student))
    return TEMPERATURE**2 * optax.losses.kl_divergence_with_log_targets(found, target).mean()


def fisher_noise(key: PRNGKeyArray, logits: Array) -> Array:
    """Noise whose covariance is the Fisher matrix of the logits' softmax."""
    probs = jax.nn.softmax(logits)
    noise = jnp.sqrt(probs) * jax.random.rademacher(key, logits.shape)
    return noise - probs * noise.sum(-1, keepdims=True)


def class_map_loss(teacher: Maps, student: Maps) -> Array:
    """The squared error of the class maps, as a share of the teacher's variance over classes."""
    return (student - teacher).var(-1).mean() / (teacher.var(-1).mean() + 1e-9)
