"""python -m skipnet SYSTEM COMMAND"""

import importlib
import sys

from runkit.command import plain_errors, run_command
from runkit.console import say

COMMANDS = {
    ("lm", "generate"): "write text with a model that can skip layers",
    ("lm", "train"): "teach a model a task, and which layers it can skip",
    ("lm", "evaluate"): "score and time a run or a model on a task",
    ("lm", "report"): "set a run beside its baselines, as a page",
    ("vision", "compress"): "prune and quantise a ResNet into an ONNX file",
    ("vision", "evaluate"): "measure the accuracy, size and speed of a run or a model",
    ("vision", "predict"): "name what images show",
    ("vision", "report"): "set runs beside their dense model, as a page",
    ("essays", "train"): "train an essay scorer, and report its agreement with people",
    ("essays", "evaluate"): "report a scorer's agreement with the human scores in a file",
    ("essays", "score"): "score a table of essays, and flag those that need a person",
}


def main() -> None:
    if (words := tuple(sys.argv[1:3])) in COMMANDS:
        with plain_errors():
            module = importlib.import_module("skipnet.{}.commands.{}".format(*words))
        run_command(module.Flags, module.main, module.describe, len(words))
    elif {"-h", "--help"} & set(words):
        print("usage: python -m skipnet SYSTEM COMMAND [--help]\n")
        print("\n".join(f"  {' '.join(name):18}{purpose}" for name, purpose in COMMANDS.items()))
    else:
        say(f"error: give one of these commands: {', '.join(map(' '.join, COMMANDS))}")
        sys.exit(2)


if __name__ == "__main__":
    main()
