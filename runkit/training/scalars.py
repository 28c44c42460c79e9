"""A run's loss and validation metrics, for TensorBoard."""

import time
from pathlib import Path

from runkit.storage.files import replacing
from runkit.storage.rundir import Record


def write_scalars(folder: Path, record: Record) -> None:
    """Each step has its own file, so a resumed run neither repeats a point nor deletes a file."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    event = Event(wall_time=time.time(), step=record["step"])
    scalars = {f"validation/{name}": value for name, value in record["validation"].items()}
    for tag, value in ({"train/loss": record["loss"]} | scalars).items():
        if isinstance(value, int | float):
            event.summary.value.add(tag=tag, simple_value=value)
    path = folder / f"events.out.tfevents.{record['step']:010}"
    with replacing(path) as partial, partial.open("wb") as file:
        RecordWriter(file).write(event.SerializeToString())
