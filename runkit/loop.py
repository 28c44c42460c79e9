"""The training loop: data parallel, resumable, and keeping the weights that validate best."""

import itertools
import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from runkit.allocator import reusing_freed_memory
from runkit.cli.console import progress_bar, say
from runkit.distributed import hosts
from runkit.distributed.devices import across_hosts, joined
from runkit.errors import UserError
from runkit.prefetch import prefetch
from runkit.settings import LoopSettings
from runkit.stopwatch import Stopwatch
from runkit.storage.rundir import Record, RunDirectory
from runkit.training.checkpoints import Checkpoints
from runkit.training.curves import draw_curves
from runkit.training.interruption import deferred_interruption
from runkit.training.scalars import write_scalars
from runkit.training.step import Batch, Params, Scalar, Schedule, compiled_step, initial_state

CHECKPOINT_SECONDS = 120
BATCHES_AHEAD = 8


@dataclass(frozen=True)
class Task:
    """What a system gives the loop."""

    title: str
    params: Params
    loss: Callable[..., Scalar]
    batch: Callable[[int], Batch]
    """This host's share of a step's batch, in the same shapes as the other hosts'.
    Depending on the step alone, it makes resuming exact."""
    validate: Callable[[Params], Mapping[str, Any]]
    merit: Callable[[Any], float | None]
    """Of validation metrics. The weights with the highest are kept; None ranks last."""
    frozen: Any = None
    """Weights that are not trained. With them, the loss and batch are `accumulating_step`'s."""
    merit_noise: float = 0
    """Later weights are kept if they come this close to the highest merit so far."""
    metadata: Record = field(default_factory=dict)
    """Stored with the best weights."""


class Outcome(TypedDict):
    steps: int
    seconds: float
    input_wait_fraction: float
    best_step: int


@dataclass
class Position:
    """How far a run has come, over all the processes that have worked on it."""

    step: int = 0
    seconds: float = 0
    """Not counting compilation."""
    input_wait_seconds: float = 0
    validations: int = 0

    def progress(self, settings: LoopSettings) -> float:
        by_steps = self.step / (settings.steps or math.inf)
        by_time = self.seconds / (60 * (settings.max_minutes or math.inf))
        return min(1.0, max(by_steps, by_time))

    def validations_due(self, settings: LoopSettings) -> int:
        return int(self.progress(settings) * settings.validations + 1e-9)


def fit(task: Task, settings: LoopSettings, run: RunDirectory, mesh: Mesh) -> Outcome:
    """Train until `settings.steps` or `settings.max_minutes`, from the run's last checkpoint.

    Args:
        task: The weights, the loss, the batches and the validation.
        settings: The optimiser and the length of the run.
        run: Receives the checkpoints, the log and the weights that validate best.
        mesh: This host's devices.

    Returns:
        The steps and seconds trained, the share spent waiting for batches, and the best step.

    Raises:
        UserError: If the loss stops being finite, or a file cannot be written.
        KeyboardInterrupt: After saving, if the run was asked to stop.
    """
    if settings.steps is None and settings.max_minutes is None:
        raise ValueError("a run needs a limit in steps or in minutes")
    everywhere = across_hosts(mesh)
    train_step = compiled_step(task.loss, task.frozen, settings, everywhere)
    state = jax.tree.map(np.array, initial_state(task.params, settings))
    position, scratch = Position(), run.scratch
    say(f"training {task.title} on {everywhere.size} {mesh.devices.flat[0].device_kind}")

    with deferred_interruption() as should_stop, Checkpoints(scratch.checkpoints) as checkpoints:
        if restored := checkpoints.restore(state):
            state, position = restored[0], Position(**restored[1])
            say(f"resuming {run.path} from step {position.step}")
            # A run that has been given a longer budget has validations to make again.
            position.validations = min(position.validations, position.validations_due(settings))
        state = joined(_on(mesh, state), everywhere)
        log = [record for record in scratch.read_log() if record["step"] <= position.step]
        losses = _RunningLoss(run)
        saved_at, stopping = position.seconds, False
        batches = prefetch(task.batch, itertools.count(position.step), ahead=BATCHES_AHEAD)
        bar = progress_bar(desc=task.title, total=1, bar_format=_BAR)

        def is_boundary() -> bool:
            due = position.validations_due(settings) > position.validations
            return due or stopping or position.seconds - saved_at >= CHECKPOINT_SECONDS

        with closing(batches), bar, hosts.stepping(), reusing_freed_memory(), Stopwatch() as watch:
            clock = _SharedClock(watch, position.step, position.seconds)
            while position.validations < settings.validations and not stopping:
                asked = watch.read()
                batch = next(batches)
                position.input_wait_seconds += max(0, watch.read() - asked)
                schedule = np.array([position.progress(settings), settings.learning_rate], "f")
                state, loss = train_step(state, batch, Schedule(*schedule))
                losses.add(loss)
                position.step += 1
                position.seconds, stopping = clock.estimate(position.step), should_stop()
                if is_boundary() or not clock.step_seconds:
                    losses.wait()
                    position.seconds = clock.agree(position.step)
                bar.update(position.progress(settings) - bar.n)
                if not is_boundary():
                    continue

                if (due := position.validations_due(settings)) > position.validations:
                    position.validations = due
                    mean = losses.take_mean()
                    average = _on(mesh, state.average)
                    log.append(_validate(task, average, position, mean, scratch, log))
                    scratch.write_log(log)
                    hosts.on_leader(write_scalars)(scratch.tensorboard, log[-1])
                    headline = dict(itertools.islice(log[-1]["validation"].items(), 2))
                    bar.set_postfix({"loss": mean} | headline, refresh=False)
                checkpoints.save(position.step, state, asdict(position))
                saved_at = position.seconds
    if stopping:
        raise KeyboardInterrupt

    run.keep_results()
    hosts.on_leader(draw_curves)(log, task.title, run.curves)
    return {
        "steps": position.step,
        "seconds": position.seconds,
        "input_wait_fraction": position.input_wait_seconds / position.seconds,
        "best_step": (run.best_record() or log[-1])["step"],
    }


_BAR = "{desc}: {percentage:3.0f}%|{bar:20}| {elapsed}<{remaining}{postfix}"


def _on(mesh: Mesh, tree: Params) -> Params:
    """A whole copy on each device."""
    return jax.device_put(jax.device_get(tree), NamedSharding(mesh, PartitionSpec()))


@hosts.on_leader
def _validate(
    task: Task,
    params: Params,
    position: Position,
    loss: float,
    run: RunDirectory,
    log: list[Record],
) -> Record:
    record = {
        "step": position.step,
        "seconds": position.seconds,
        "loss": loss,
        "validation": task.validate(params),
    }

    def merit(candidate: Record | None) -> float:
        value = task.merit(candidate["validation"]) if candidate else None
        return -math.inf if value is None else value

    if merit(record) >= max(map(merit, [run.best_record(), *log])) - task.merit_noise:
        run.save_best(params, record | task.metadata)
    return record


@dataclass
class _SharedClock:
    """Hosts must decide alike. They ask for the leader's time at boundaries, and in between they
    count steps at the speed so far."""

    watch: Stopwatch
    first_step: int
    earlier_seconds: float
    step_seconds: float = 0

    def estimate(self, step: int) -> float:
        counted = (step - self.first_step) * self.step_seconds
        return self.earlier_seconds + (self.watch.read() if hosts.count() == 1 else counted)

    def agree(self, step: int) -> float:
        seconds = hosts.on_leader(self.watch.read)()
        self.step_seconds = seconds / (step - self.first_step)
        return self.earlier_seconds + seconds


class _RunningLoss:
    """Reads each loss a step late, so that the device always has a step queued."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._pending: jax.Array | None = None
        self._values: list[float] = []

    def add(self, loss: jax.Array) -> None:
        self.wait()
        self._pending = loss

    def wait(self) -> None:
        if self._pending is None:
            return
        self._values.append(float(self._pending))
        self._pending = None
        if not math.isfinite(self._values[-1]):
            raise UserError(
                f"{self._run.path}: the loss became {self._values[-1]}; finished stages and the "
                "best weights so far are kept; try a lower learning rate in a new --out"
            )

    def take_mean(self) -> float:
        self.wait()
        values, self._values = self._values, []
        return sum(values) / len(values)
