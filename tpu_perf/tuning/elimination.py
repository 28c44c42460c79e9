"""Minimises a sum of tables over discrete variables, by eliminating one variable at a time."""

import heapq
import math
import time
from collections.abc import Iterable

import numpy as np

type Factor = tuple[tuple[int, ...], np.ndarray]
"""Variables in ascending order, and a table with an axis for each."""

LARGEST_TABLE = 1 << 17
PATIENCE = 3


def minimise(
    factors: Iterable[Factor], sizes: np.ndarray, start: np.ndarray, seconds: float
) -> tuple[np.ndarray, bool]:
    """An assignment no worse than `start`, and whether it is known to be the best.

    Where a table would grow too large, some variables keep their values and the rest are solved
    exactly. Passes hold other variables in turn, until each has been free since the last gain.
    """
    deadline, rng = time.perf_counter() + seconds, np.random.default_rng(0)
    merged: dict[tuple[int, ...], np.ndarray] = {}
    for scope, table in factors:
        merged[scope] = merged.get(scope, 0) + table
    best, lowest, idle = start, math.inf, 0
    waiting = np.zeros(len(sizes), int)
    while idle < PATIENCE or waiting.max() >= idle:
        order, held = _plan(merged, sizes.tolist(), waiting, rng)
        waiting = (waiting + 1) * np.isin(np.arange(len(sizes)), held)
        best = _solve(merged, sizes, order, best)
        total = sum(table[tuple(best[list(scope)])] for scope, table in merged.items())
        idle, lowest = 0 if total < lowest * (1 - 1e-9) else idle + 1, total
        if not held or time.perf_counter() > deadline:
            break
    return best, not held


def _plan(
    scopes: Iterable[tuple[int, ...]],
    sizes: list[int],
    waiting: np.ndarray,
    rng: np.random.Generator,
) -> tuple[list[int], list[int]]:
    """An order of elimination, smallest table first, and the variables that it leaves out.

    `waiting` counts the passes for which each has been left out.
    """
    around: dict[int, set[int]] = {v: set() for v, size in enumerate(sizes) if size > 1}
    for scope in scopes:
        free = around.keys() & scope
        for variable in free:
            around[variable] |= free - {variable}

    def table_size(variable: int) -> int:
        return sizes[variable] * math.prod(sizes[other] for other in around[variable])

    queue = [(table_size(variable), rng.random(), variable) for variable in around]
    heapq.heapify(queue)
    order, held = [], []
    while queue:
        size, _, variable = heapq.heappop(queue)
        if variable not in around or size != table_size(variable):
            continue
        if size > LARGEST_TABLE:
            # Holding a well-connected variable frees the most, and chance varies the passes.
            choices = sorted(around[variable] | {variable})
            variable = max(choices, key=lambda v: len(around[v]) * rng.random() / 4.0 ** waiting[v])
            held.append(variable)
        else:
            order.append(variable)
        neighbours = around.pop(variable)
        for other in neighbours:
            around[other].discard(variable)
            if size <= LARGEST_TABLE:
                around[other] |= neighbours - {other}
            heapq.heappush(queue, (table_size(other), rng.random(), other))
    return order, held


def _solve(
    factors: dict[tuple[int, ...], np.ndarray], sizes: np.ndarray, order: list[int], now: np.ndarray
) -> np.ndarray:
    place = {variable: index for index, variable in enumerate(order)}
    buckets: dict[int, list[Factor]] = {variable: [] for variable in order}

    def file(scope: tuple[int, ...], table: np.ndarray) -> None:
        if scope:
            buckets[min(scope, key=place.__getitem__)].append((scope, table))

    for scope, table in factors.items():
        rest = table[tuple(slice(None) if v in place else now[v] for v in scope)]
        file(tuple(v for v in scope if v in place), rest)
    for variable in order:
        joint = sorted({variable}.union(*(scope for scope, _ in buckets[variable])))
        total = np.zeros(sizes[joint])
        for scope, table in buckets[variable]:
            total += table.reshape([sizes[v] if v in scope else 1 for v in joint])
        file(tuple(v for v in joint if v != variable), total.min(joint.index(variable)))

    best = now.copy()
    for variable in reversed(order):
        costs = np.zeros(sizes[variable])
        for scope, table in buckets[variable]:
            costs += table[tuple(slice(None) if v == variable else best[v] for v in scope)]
        # Among equals, the value that it had stays.
        if costs.min() < costs[best[variable]]:
            best[variable] = costs.argmin()
    return best
