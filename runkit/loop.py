"""The training loop: data parallel, resumable, and keeping the weights that validate best."""

import itertools
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from runkit.checkpoints import Checkpoints
from runkit.console import progress_bar, say
from runkit.curves import draw_curves
from runkit.errors import UserError
from runkit.prefetch import prefetch
from runkit.rundir import Record, RunDirectory
from runkit.settings import LoopSettings
from runkit.step import Batch, Params, Scalar, initial_state, replicated_step

CHECKPOINT_SECONDS = 120
BATCHES_AHEAD = 8


@dataclass(frozen=True)
class Task:
    """What a system gives the loop."""

    title: str
    params: Params
    loss: Callable[..., Scalar]
    batch: Callable[[int], Batch]
    """The batch of a step. It must depend on the step alone: that makes a resumed run exact."""
    validate: Callable[[Params], Record]
    merit: Callable[[Record], float | None]
    """Of validation metrics. The weights with the highest are kept; None ranks last."""
    make_step: Callable[..., Callable] = replicated_step
    """From the loss, the settings and the mesh to the compiled step."""


@dataclass
class Position:
    """How far a run has come, over all the processes that have worked on it."""

    step: int = 0
    seconds: float = 0
    input_wait_seconds: float = 0
    validations: int = 0

    def progress(self, settings: LoopSettings) -> float:
        by_steps = self.step / (settings.steps or math.inf)
        by_time = self.seconds / (60 * (settings.max_minutes or math.inf))
        return min(1.0, max(by_steps, by_time))


def fit(task: Task, settings: LoopSettings, run: RunDirectory, mesh: Mesh) -> Record:
    """Train until `settings.steps` or `settings.max_minutes`, from the run's last checkpoint."""
    if settings.steps is None and settings.max_minutes is None:
        raise ValueError("a run needs a limit in steps or in minutes")
    train_step = task.make_step(task.loss, settings, mesh)
    state = jax.device_get(jax.jit(partial(initial_state, settings=settings))(task.params))
    position = Position()
    say(f"training {task.title} on {mesh.size} {mesh.devices.flat[0].device_kind}")

    with closing(Checkpoints(run.checkpoints)) as checkpoints:
        if restored := checkpoints.restore(state):
            state, position = restored[0], Position(**restored[1])
            say(f"resuming {run.path} from step {position.step}")
        state = jax.device_put(state, NamedSharding(mesh, PartitionSpec()))
        log = [record for record in run.read_log() if record["step"] <= position.step]
        losses = _RunningLoss(run)
        saved_at = position.seconds
        origin = time.perf_counter() - position.seconds
        batches = prefetch(task.batch, itertools.count(position.step), ahead=BATCHES_AHEAD)
        bar = progress_bar(desc=task.title, total=1, bar_format=_BAR)

        with closing(batches), bar:
            while position.validations < settings.validations:
                asked = time.perf_counter()
                batch = next(batches)
                position.input_wait_seconds += time.perf_counter() - asked
                state, loss = train_step(state, batch, np.float32(position.progress(settings)))
                losses.add(loss)
                position.step += 1
                position.seconds = time.perf_counter() - origin
                bar.update(position.progress(settings) - bar.n)

                due = int(position.progress(settings) * settings.validations + 1e-9)
                if due > position.validations:
                    position.validations = due
                    log.append(_validate(task, state.average, position, losses.take_mean(), run))
                    run.write_log(log)
                    headline = dict(itertools.islice(log[-1]["validation"].items(), 2))
                    bar.set_postfix({"loss": log[-1]["loss"]} | headline, refresh=False)
                elif position.seconds - saved_at < CHECKPOINT_SECONDS:
                    continue
                losses.wait()
                checkpoints.save(position.step, state, asdict(position))
                saved_at = position.seconds

    draw_curves(log, task.title, run.curves)
    return {
        "steps": position.step,
        "seconds": position.seconds,
        "input_wait_fraction": position.input_wait_seconds / position.seconds,
        "best_step": (run.best_record() or log[-1])["step"],
    }


_BAR = "{desc}: {percentage:3.0f}%|{bar:20}| {elapsed}<{remaining}{postfix}"


def _validate(
    task: Task, params: Params, position: Position, loss: float, run: RunDirectory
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

    if merit(record) >= merit(run.best_record()):
        run.save_best(params, record)
    return record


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
                f"{self._run.path}: the loss became {self._values[-1]}; the best weights so far "
                "are kept; try a lower --learning-rate in a new --out"
            )

    def take_mean(self) -> float:
        self.wait()
        values, self._values = self._values, []
        return sum(values) / len(values)
