"""Which of a model's outputs each class is, where their names do not say."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import linear_sum_assignment

from skipnet.vision.card import Card, class_key, placeholder
from skipnet.vision.data.images import Images
from skipnet.vision.inference.classifier import probabilities

LEAST_SKILL = 0.5
"""Of a head whose size and names do not suggest that it was made for these classes."""


class Match(NamedTuple):
    outputs: dict[str, int]
    """By class name."""
    skill: float


def skill(answers: Int[np.ndarray, " images"], labels: Int[np.ndarray, " images"]) -> float:
    """Accuracy, scaled so that always naming the commonest class scores 0 and no error scores 1."""
    chance = np.bincount(labels).max() / len(labels)
    return float(((answers == labels).mean() - chance) / max(1 - chance, 1e-9))


def is_sized_for(card: Card, images: Images) -> bool:
    """Whether it has an output for each class, and names none of them."""
    return card.unnamed and len(card.classes) == len(images.classes)


def match_outputs(
    logits: Float[np.ndarray, "images outputs"], images: Images, card: Card
) -> Match | None:
    """The usual order of classes, unless the model's answers bear out another.

    Returns:
        None if the head has too few outputs, or does not answer to these classes.
    """
    names, labels, answers = images.classes, images.labels, logits.argmax(1)
    if logits.shape[1] < len(names):
        return None

    def classes_of(outputs: np.ndarray) -> np.ndarray:
        classes = np.full(logits.shape[1], -1)
        classes[outputs] = np.arange(len(names))
        return classes[answers]

    def assigned(rows: np.ndarray) -> np.ndarray:
        # Probabilities only break ties between the counts of answers.
        votes = np.zeros((len(names), logits.shape[1]))
        np.add.at(votes, labels[rows], probabilities(logits[rows]) / len(labels))
        np.add.at(votes, (labels[rows], answers[rows]), 1)
        return linear_sum_assignment(votes, maximize=True)[1]

    orders = _usual_orders(names, logits.shape[1])
    options = [(order, skill(classes_of(order), labels)) for order in orders]
    # Each half of a class is scored under the other's assignment, which cannot fit it by chance.
    half = np.argsort(np.argsort(labels, kind="stable")) % 2 == 0
    crossed = np.where(half, classes_of(assigned(~half)), classes_of(assigned(half)))
    options.append((assigned(np.arange(len(labels))), skill(crossed, labels)))
    outputs, best = max(options, key=lambda option: option[1])
    if best < LEAST_SKILL and not is_sized_for(card, images):
        return None
    return Match(dict(zip(names, outputs.tolist(), strict=True)), best)


def renamed(card: Card, outputs: dict[str, int]) -> Card:
    """Other outputs keep their names, unless a class now has the same."""
    names, taken = {index: name for name, index in outputs.items()}, set(map(class_key, outputs))
    classes = tuple(
        names.get(index, placeholder(index) if class_key(own) in taken else own)
        for index, own in enumerate(card.classes)
    )
    return replace(card, classes=classes, imagenet=False)


def in_words(outputs: dict[str, int]) -> str:
    pairs = sorted((index, name) for name, index in outputs.items())
    listed = ", ".join(f"{index} is {name}" for index, name in pairs[:10])
    return f"{listed}, ..." if len(pairs) > 10 else listed


def _usual_orders(names: tuple[str, ...], outputs: int) -> list[np.ndarray]:
    """Folders as torchvision and Hugging Face sort them, and folders that are numbered."""
    orders = [np.argsort(np.argsort(names))]
    numbers = [int(name) for name in names if name.isdecimal() and int(name) < outputs]
    return [np.array(numbers), *orders] if len(set(numbers)) == len(names) else orders
