VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
# Colab's Python, for `make notebooks`.
COLAB_PYTHON ?= python3.13
BIN := .venv/bin
DEMO := runs/demo
REAL_DATA ?= ../shared/data

.PHONY: demo test test-slow lint notebooks bench bench-ranking bench-tuning bench-lm bench-vision bench-essays

demo: .venv/installed-all
	rm -rf $(DEMO)
	$(BIN)/tpu-perf simulate --out $(DEMO)/data
	$(BIN)/tpu-perf train --config configs/layout_joint.toml --steps 2000 --data $(DEMO)/data --out $(DEMO)/layout
	$(BIN)/tpu-perf train --collection tile:xla --steps 500 --data $(DEMO)/data --out $(DEMO)/tile
	$(BIN)/tpu-perf evaluate --run $(DEMO)/layout --data $(DEMO)/data --split test
	$(BIN)/tpu-perf evaluate --run $(DEMO)/tile --data $(DEMO)/data --split test
	$(BIN)/tpu-perf submit --run $(DEMO)/layout $(DEMO)/tile --data $(DEMO)/data --out $(DEMO)/simulated_submission.csv

test: .venv/installed-test
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m "not slow"

test-slow: .venv/installed-test
	$(BIN)/python -m pytest -n 2 -m slow

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

notebooks: .venv/installed-test
	COLAB_PYTHON=$(COLAB_PYTHON) $(BIN)/python -m pytest tests/colab/first_run.py

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.growth

bench-ranking: .venv/installed-bench
	$(BIN)/python -m benchmarks.unseen
	$(BIN)/python -m benchmarks.ranking.step
	$(BIN)/python -m benchmarks.ranking.scoring
	$(BIN)/python -m benchmarks.ranking.real_files
	$(BIN)/python -m benchmarks.ranking.scale

bench-tuning: .venv/installed-bench
	$(BIN)/tpu-perf collect --out runs/corpus --programs tiles --rounds 8
	$(BIN)/tpu-perf collect --out runs/corpus --programs layouts --configs 64
	$(BIN)/python -m benchmarks.tuning.generalisation runs/corpus
	$(BIN)/tpu-perf train --collection tile:xla --steps 1000 --data runs/corpus --out runs/corpus_run
	$(BIN)/python -m tpu_perf.collect --out runs/unseen --programs benchmarks.tuning.unseen --configs 200
	$(BIN)/python -m benchmarks.tuning.replay runs/unseen runs/corpus_run
	$(BIN)/python -m benchmarks.tuning.autotuning

bench-lm: .venv/installed-bench
	$(BIN)/python -m benchmarks.lm.skipping
	$(BIN)/python -m benchmarks.lm.decoding
	$(BIN)/python -m benchmarks.lm.quality
	$(BIN)/skipnet lm draft --model HuggingFaceTB/SmolLM2-135M-Instruct --task instructions --data $(REAL_DATA)/text/dolly/dev.jsonl
	$(BIN)/python -m benchmarks.lm.drafting
	$(BIN)/python -m benchmarks.lm.serving

bench-vision: .venv/installed-bench
	$(BIN)/skipnet vision compress --prune 0 --data $(REAL_DATA)/imagenet --out runs/bench_int8
	$(BIN)/python -m benchmarks.vision.peers $(REAL_DATA)/imagenet runs/bench_int8
	$(BIN)/skipnet vision compress --config configs/vision_imagenet.toml --data $(REAL_DATA)/imagenet --out runs/bench_imagenet
	$(BIN)/python -m benchmarks.vision.smaller_input $(REAL_DATA)/imagenet runs/bench_imagenet 152
	$(BIN)/python -m benchmarks.vision.torch_pruning_peer $(REAL_DATA)/imagenet runs/bench_imagenet
	$(BIN)/skipnet vision compress --config configs/vision_flowers_quick.toml --data $(REAL_DATA)/flowers --out runs/bench_flowers
	$(BIN)/python -m benchmarks.vision.equal_training $(REAL_DATA)/flowers runs/bench_flowers

bench-essays: .venv/installed-bench
	$(BIN)/skipnet essays train --config configs/essays_asap.toml --data $(REAL_DATA)/asap/training_set_rel3.tsv --out runs/asap
	$(BIN)/python -m benchmarks.essays.folds configs/essays_asap_fast.toml runs/folds
	$(BIN)/python -m benchmarks.essays.speed runs/folds/0
	$(BIN)/python -m benchmarks.essays.anchors runs/folds/0
	$(BIN)/python -m benchmarks.essays.flags runs/asap
	$(BIN)/python -m benchmarks.essays.few_essays
	$(BIN)/python -m benchmarks.essays.classroom 5
	$(BIN)/python -m benchmarks.essays.gaming --honest 300
	$(BIN)/python -m benchmarks.essays.gaming --honest 300 --layers 1

.venv/created: .python-version
	@$(PYTHON) -c "" 2>/dev/null || { echo "$(PYTHON) is needed: get it with 'uv python install $(VERSION)' or from python.org, or name it with PYTHON=PATH" >&2; exit 2; }
	$(PYTHON) -m venv --clear .venv
	touch $@

.venv/installed-%: pyproject.toml constraints.txt .venv/created
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[$*]"
	touch $@
