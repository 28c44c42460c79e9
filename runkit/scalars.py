"""A run's loss and validation metrics, for TensorBoard."""

import time
from pathlib import Path

from runkit.files import replacing
from runkit.rundir import Record


def write_scalars(folder: Path, record: Record) -> None:
    """Each step has its own file, so a resumed run neither repeats a point nor deletes a file."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    event = Event(wall_time=time.time(), step=record["step"])
    scalars = {f"validation/{name}": value for name, value in record["validation"].items()}
    for tag, value in ({"train/loss": record["loss"]} | scalars).items():
        if isinstance(value, int | float):
            event.summary.value.add(tag=tag, simple_value=value)
    with replacing(folder / f"events.out.tfevents.{record['step']:010}") as partial:
        writer = RecordWriter(str(partial))
        writer.write(event.SerializeToString())
        writer.close()
