PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
export WANDB_ERROR_REPORTING := false

.PHONY: run install test test-zoo test-download lint smoke bench rates gpu-check

run: $(INSTALLED)
	$(BIN)/fa-run -m experiment=tour

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The tests' tensors are small, so two processes are faster than two threads.
PYTEST_ON_TWO := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses=2 --dist=worksteal

test: $(INSTALLED)
	$(PYTEST_ON_TWO) -m 'not zoo and not download'

test-zoo: $(INSTALLED)
	$(PYTEST_ON_TWO) -m 'zoo and not download' --durations=10

test-download: $(INSTALLED)
	$(BIN)/pytest -q -m download

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Runs in an empty folder, and fails unless every rule finishes well above chance.
smoke: $(INSTALLED)
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && cd "$$folder" && \
	"$(CURDIR)/$(BIN)/fa-run" -m 'mode=glob(*)' epochs=5 wandb.mode=offline output_dir=out && \
	"$(CURDIR)/$(BIN)/python" "$(CURDIR)/.ci/check_smoke.py" out/comparison.csv

# pcx needs an old JAX, so it gets an environment of its own.
.venv/pcx/installed: $(INSTALLED)
	$(PYTHON) -m venv .venv/pcx
	.venv/pcx/bin/pip install --quiet pcx==0.6.3 jax==0.4.33 jaxlib==0.4.33
	touch $@

# BioTorch pins an old torch, and runs on the present one. Its package `tests` would hide ours.
.venv/biotorch: | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ biotorch==0.0.16

bench: .venv/pcx/installed .venv/biotorch
	PYTHONPATH=.venv/biotorch $(BIN)/python -m benchmarks $(ARGS)

# Tunes the rates of conf/rates.yaml again. All of them take many hours, so name some in ARGS.
rates: $(INSTALLED)
	$(BIN)/python -m benchmarks.rates $(ARGS)

# Writes gpu-report.md, in under 8 minutes.
gpu-check: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)
