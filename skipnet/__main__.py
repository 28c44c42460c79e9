"""skipnet SYSTEM COMMAND, or python -m skipnet SYSTEM COMMAND"""

from runkit.cli.command import run_subcommand

COMMANDS: dict[tuple[str, ...], str] = {
    ("lm", "generate"): "write text with a model that can skip layers",
    ("lm", "train"): "teach a model a task, and which layers it can skip",
    ("lm", "draft"): "train a draft head, so that a model writes the same text sooner",
    ("lm", "evaluate"): "score and time a run or a model on a task",
    ("lm", "classify"): "label the rows of a table, with probabilities",
    ("lm", "serve"): "answer OpenAI's API on this machine",
    ("lm", "report"): "set a run beside its baselines, as a page",
    ("lm", "export"): "write a run or a pruned model as a folder that transformers loads",
    ("vision", "compress"): "prune and quantise a CNN into an ONNX file",
    ("vision", "evaluate"): "measure the accuracy, size and speed of a run or a model",
    ("vision", "predict"): "name what images show",
    ("vision", "report"): "set runs beside their dense model, as a page",
    ("essays", "train"): "train an essay scorer, and report its agreement with people",
    ("essays", "evaluate"): "report a scorer's agreement with the human scores in a file",
    ("essays", "score"): "score a table of essays, and flag those that need a person",
}


def main() -> None:
    run_subcommand(COMMANDS, "skipnet.{}.commands.{}")


if __name__ == "__main__":
    main()
