"""Other software on the same inputs. Each function loads, and returns the call to time.

They import late, so that each process pays only for what its peer needs.
"""

import csv
import os
from pathlib import Path

LM, BERT = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilbert-base-uncased"


def ranking():
    from benchmarks.ranking import winner

    model = winner.Winner([winner.load(Path("graph.npz"))])
    # Its fastest batch holds about 11,000 pairs of a config and a node.
    batch = max(2, 11_400 // len(winner.load(Path("graph.npz")).opcodes))
    return lambda: model.score(winner.load(Path("graph.npz")), batch, winner.BFLOAT16)


def generating():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(LM, dtype="bfloat16")
    tokenizer = transformers.AutoTokenizer.from_pretrained(LM)
    prompt = tokenizer(Path("prompt.txt").read_text(), return_tensors="pt")
    return lambda: model.generate(**prompt, max_new_tokens=64, min_new_tokens=64, do_sample=False)


def generating_natively():
    from tokenizers import Tokenizer

    from benchmarks.lm.llama_cpp_peer import LlamaCpp

    model = LlamaCpp(Path("lm.gguf"), 1, 1280, flash_attention=True)
    prompt = Tokenizer.from_file("tokenizer.json").encode(Path("prompt.txt").read_text()).ids
    return lambda: model.generate([prompt], 64)


def quantising():
    from benchmarks.vision.peers import peer
    from skipnet.vision.data.reading import read_dataset
    from skipnet.vision.inference.classifier import Classifier

    def call():
        train, validation = read_dataset("imagenet")
        from_float = Classifier.open("dense.onnx")
        for classifier in (from_float, peer(Path("dense.onnx"), "MinMax", train)[0]):
            classifier.logits(validation.sources)

    return call


def classifying():
    import numpy as np
    import onnxruntime
    from PIL import Image

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession("MinMax.onnx", options)
    mean, deviation = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]) * 255
    files = sorted(Path("imagenet/val").glob("*/*"))

    def pixels(file):
        return Image.open(file).convert("RGB").resize((256, 256)).crop((16, 16, 240, 240))

    def call():
        for start in range(0, len(files), 8):
            batch = np.stack([pixels(file) for file in files[start : start + 8]]) - mean
            session.run(None, {"image": (batch / deviation).transpose(0, 3, 1, 2)})

    return call


def encoding():
    import transformers

    from benchmarks.essays.peer import batches, seconds

    model = transformers.AutoModel.from_pretrained(BERT, dtype="bfloat16")
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)

    def call():
        with Path("new.csv").open(encoding="utf-8-sig") as file:
            texts = [row["essay"] for row in csv.DictReader(file)]
        windows = tokenizer(texts, max_length=256, truncation=True, return_overflowing_tokens=True)
        seconds(model, batches(windows["input_ids"], 512))

    return call
