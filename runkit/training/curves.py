"""Training curves from a run's metrics log."""

from pathlib import Path

from matplotlib.figure import Figure

from runkit.storage.files import replacing
from runkit.storage.rundir import Record


def draw_curves(log: list[Record], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    training, validation = figure.subplots(1, 2)
    steps = [record["step"] for record in log]
    training.plot(steps, [record["loss"] for record in log], marker=".")
    training.set(xlabel="step", ylabel="training loss")
    for name in log[0]["validation"]:
        validation.plot(steps, [record["validation"][name] for record in log], ".-", label=name)
    validation.set(xlabel="step", ylabel="validation")
    if log[0]["validation"]:
        validation.legend(loc="upper left", bbox_to_anchor=(1, 1))
    else:
        validation.remove()
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=110)
