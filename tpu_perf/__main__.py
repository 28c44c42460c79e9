"""tpu-perf COMMAND, which is the same as python -m tpu_perf.COMMAND"""

from runkit.cli.command import run_subcommand

COMMANDS: dict[tuple[str, ...], str] = {
    ("train",): "train a ranker of tile or layout configs",
    ("evaluate",): "measure a run on a labelled split",
    ("predict",): "score every config of one file",
    ("submit",): "write a Kaggle submission",
    ("kaggle",): "train all five collections, and write the submission",
    ("analyse",): "show where a ranking of one file goes wrong",
    ("replay",): "rank a labelled file from a few of its runtimes",
    ("explore",): "count and plot what each collection holds",
    ("prepare",): "prepare data ahead of training",
    ("simulate",): "write the simulated demo collection",
    ("featurize",): "turn an HLO module into TPUGraphs arrays",
    ("search",): "find the best layout under a run's model",
    ("explain",): "show what makes one layout slower than another",
    ("collect",): "measure programs on this machine, to train on",
}


def main() -> None:
    run_subcommand(COMMANDS, "tpu_perf.{}")


if __name__ == "__main__":
    main()
