"""Finds padding and stray punctuation, with linear probes on the network's token states.

The probes run in the pass that makes an essay's vector, so they cost almost no time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from skipnet.essays.data.reading import Essays
from skipnet.essays.model.backbone import Backbone
from skipnet.essays.model.encoder import Encoder, Route, in_batches
from skipnet.essays.model.examples import Examples
from skipnet.essays.model.lexical import LexicalFeatures, sentences_of
from skipnet.essays.model.windows import Packed, Rows, pack, windows_of
from skipnet.transformer.flat import Flat

FILLER, OFF_TOPIC, SOURCE, STRAY = range(4)
"""The probes. Each gives a token about -1 if it is the writer's own work, and 1 if it was added."""
EARLY_LAYERS = 2
"""Early states show a token's subject and late ones its style, so the probes read both."""
PADDED_SENTENCE = -0.25
"""A sentence whose tokens average more than this is left out."""
SHARPNESS, SMOOTHING_TOKENS = 8, 7
PENALTIES = np.array([1.0, 10.0])
"""Standard deviations of the score, for an essay that is all padding or all stray marks. Where
some was found, more was probably missed."""


class Detections(NamedTuple):
    """What one pass of the network found, on each route."""

    vectors: Float[np.ndarray, "routes essays width"]
    """Without the padded sentences."""
    shares: Float[np.ndarray, "routes essays 2"]
    """Of the tokens that are padding, and that are stray marks."""
    padded: Bool[np.ndarray, "routes sentences"]
    """For the sentences of all the essays, in order."""

    def examples(self, essays: Essays, lexical: LexicalFeatures, model: Backbone) -> list[Examples]:
        """For each route: the essays as the head must see them."""
        sentences = [sentences_of(text) for text in lexical.texts]
        ends, found = np.cumsum([len(own) for own in sentences])[:-1], []
        for vectors, shares, padded in zip(*self, strict=True):
            marks = np.split(padded, ends)
            # An essay that is all padding stays whole, so that it has a provisional score.
            rows = np.flatnonzero([own.any() and not own.all() for own in marks])
            texts = ["".join(np.array(sentences[row], object)[~marks[row]]) for row in rows]
            kept = lexical.replaced(rows, texts, model.tokenizer)
            found.append(Examples(essays, kept, vectors, shares @ PENALTIES, *shares.T))
        return found


@dataclass(frozen=True)
class PaddingDetector:
    """The linear probes of each route and prompt."""

    weights: Float[np.ndarray, "routes prompts probes features"]
    """The last prompt stands for any that was not seen."""
    biases: Float[np.ndarray, "routes prompts probes"]
    is_mark: Bool[np.ndarray, " vocabulary"]


def detect(
    detector: PaddingDetector | None,
    backbone: Backbone,
    encoder: Encoder,
    lexical: LexicalFeatures,
    prompts: np.ndarray,
    routes: Sequence[int],
) -> Detections:
    """Encodes essays, and finds their padding if there is a detector. `routes` are numbers."""
    layers = tuple(backbone.routes[route] for route in routes)
    if detector is None:
        vectors = backbone.vectors(encoder, lexical, layers)
        return Detections(vectors, np.zeros((*vectors.shape[:2], 2)), np.zeros((len(routes), 0)))
    sentences = [sentences_of(text) for text in lexical.texts]
    packed, numbers = packed_pieces(backbone, sentences)
    probes = jax.device_put((detector.weights[routes,], detector.biases[routes,], detector.is_mark))
    flat, slots = Flat.of(encoder), prompts[packed.essays].astype(np.int32)
    run = partial(_probed, layers, flat, probes)
    vectors = np.zeros((len(sentences), len(routes), backbone.architecture.width), np.float32)
    weights, shares = np.zeros((2, len(sentences), len(routes), 2))
    votes = np.zeros((sum(map(len, sentences)), len(routes)))
    quoting = np.array([False, *(flag for own in sentences for flag in _quoting(own))])
    inputs = packed.rows, numbers, quoting[numbers], slots
    for rows, (sums, kept, found, padded) in in_batches(run, inputs, backbone.mesh):
        used = np.nonzero(packed.shares[rows])
        owners = packed.essays[rows][used]
        np.add.at(vectors, owners, sums[used])
        np.add.at(weights, owners, kept[used][..., None])
        np.add.at(shares, owners, found[used] * packed.shares[rows][used][:, None, None])
        written = np.nonzero(numbers[rows])
        # A sentence that spans two windows is judged in each.
        np.add.at(votes, numbers[rows][written] - 1, 2.0 * padded[written] - 1)
    vectors /= weights[..., :1]
    return Detections(vectors.swapaxes(0, 1), shares.swapaxes(0, 1), votes.T > 0)


def _quoting(sentences: Sequence[str]) -> np.ndarray:
    """Which of an essay's sentences hold a quotation mark, or lie between a pair of them."""
    marks = np.array([sum(map(sentence.count, '"\u201c\u201d')) for sentence in sentences])
    before = marks.cumsum()
    return (marks > 0) | ((before % 2 == 1) & (before < before[-1]))


def packed_pieces(
    backbone: Backbone, essays: Sequence[Sequence[str]]
) -> tuple[Packed, Int[np.ndarray, "rows tokens"]]:
    """Essays given in pieces, and each token's piece, counted from 1 over all of them. [CLS], [SEP]
    and empty places are in piece 0."""
    encoded = enumerate(backbone.tokenizer.encode_many([p for own in essays for p in own]), 1)
    tokens, pieces = [], []
    for own in essays:
        numbers, framed = zip(*(next(encoded) for _ in own), strict=True)
        bodies = [ids[1:-1] for ids in framed]
        tokens.append(np.concatenate([framed[0][:1], *bodies, framed[0][-1:]]))
        pieces.append(np.pad(np.repeat(numbers, [len(body) for body in bodies]), 1))
    packed, numbered = (
        pack([windows_of(own, backbone.window) for own in values], backbone.window)
        for values in (tokens, pieces)
    )
    return packed, numbered.rows.tokens


@partial(jax.jit, static_argnames="routes")
def probed_states(
    flat: Flat[Encoder], rows: Rows, routes: tuple[Route, ...]
) -> Float[Array, "rows tokens routes 2 width"]:
    """The early states and the last."""
    states = flat.tree.states(rows, [part for r in routes for part in (r[:EARLY_LAYERS], r)])
    return jnp.stack(states, axis=2).reshape(*rows.tokens.shape, len(routes), 2, -1)


@partial(jax.jit, static_argnums=0)
def _probed(
    routes: tuple[Route, ...],
    flat: Flat[Encoder],
    probes: tuple[Array, Array, Array],
    rows: Rows,
    sentences: Int[Array, "rows tokens"],
    quoting: Bool[Array, "rows tokens"],
    prompts: Int[Array, "rows slots"],
) -> tuple[Array, ...]:
    """For each slot the sum of its kept states, their count, and its shares of padding and stray
    marks; and for each token whether its sentence is padding."""
    (weights, biases, is_mark), states = probes, probed_states(flat, rows, routes)
    einsum = partial(jnp.einsum, precision="highest")
    members, features = rows.members.astype(states.dtype), states.reshape(*states.shape[:3], -1)
    by_slot = einsum("btrf,rbspf->btrsp", features, weights[:, prompts])
    by_slot += biases[:, prompts].swapaxes(0, 1)[:, None]
    logits = einsum("btrsp,bst->btrp", by_slot, members)
    # The source is evidence when it is quoted, and padding when it is passed off as one's own.
    logits = logits.at[..., SOURCE].set(jnp.where(quoting[..., None], -1, logits[..., SOURCE]))

    written, places = sentences > 0, jnp.arange(sentences.shape[1])
    neighbours = (rows.segments[:, :, None] == rows.segments[:, None]) & written[:, None]

    def mean_over(group: Bool[Array, "rows tokens tokens"]) -> Float[Array, "rows tokens routes"]:
        group &= neighbours
        shares = group / jnp.maximum(group.sum(-1, keepdims=True), 1)
        return einsum("btu,burp->btrp", shares, logits[..., :STRAY]).max(-1)

    padded = mean_over(sentences[:, :, None] == sentences[:, None]) > PADDED_SENTENCE
    smoothed = mean_over(abs(places[:, None] - places) <= SMOOTHING_TOKENS // 2)
    chances = jax.nn.sigmoid(SHARPNESS * jnp.stack([smoothed, logits[..., STRAY]], axis=-1))
    chances *= jnp.stack([written, written & is_mark[rows.tokens]], axis=-1)[:, :, None]
    found = einsum("bst,btrp->bsrp", members / jnp.maximum(members.sum(-1)[..., None], 1), chances)
    # The small weight leaves a vector for an essay that is all padding.
    kept = members[..., None] * jnp.where(padded | ~written[..., None], 1e-4, 1)[:, None]
    return einsum("bstr,btrw->bsrw", kept, states[:, :, :, -1]), kept.sum(2), found, padded
