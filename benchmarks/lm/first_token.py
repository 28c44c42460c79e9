"""The whole `generate` command up to its first token, with an empty and a filled compile cache.

python -m benchmarks.lm.first_token [PYTHON ...]
"""

import sys
import tempfile

from benchmarks.common import run, show
from benchmarks.lm.decoding import jax_version
from benchmarks.lm.inputs import LARGE, SMALL, passages
from skipnet.hub import model_folder
from skipnet.transformer.tokenizer import Tokenizer


def main(pythons):
    for model in (SMALL, LARGE):
        for length in (32, 1000):
            prompt = Tokenizer(model_folder(model)).decode(passages(1, length)[0])
            flags = "--model", model, "--precision", "int8", "--raw", "--prompt", prompt
            for python in pythons:
                with tempfile.TemporaryDirectory() as cache:
                    cold, warm = (
                        run(
                            "skipnet",
                            "lm",
                            "generate",
                            *flags,
                            "--max-new-tokens",
                            1,
                            cache=cache,
                            python=python,
                        )
                        for _ in range(2)
                    )
                show(
                    "first token",
                    model=model,
                    prompt_tokens=length,
                    jax=jax_version(python),
                    cold_seconds=cold.seconds,
                    warm_seconds=warm.seconds,
                    peak_gigabytes=warm.peak_gigabytes,
                )


if __name__ == "__main__":
    main(sys.argv[1:] or [sys.executable])
