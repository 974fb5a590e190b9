# The Python that .python-version names, where it is installed, and otherwise python3.
PINNED_VERSION := $(shell cat .python-version)
PYTHON ?= $(shell python$(PINNED_VERSION) -c '' 2> /dev/null && echo python$(PINNED_VERSION) || echo python3)
VERSION := $(shell $(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")')
# ONNX Runtime has no wheel for a later Python. Its tests skip there.
ifeq ($(VERSION),$(PINNED_VERSION))
DEV_EXTRAS := train,gpu,dev
else
DEV_EXTRAS := train,dev
endif
BIN := .venv/bin
VENV := .venv/python-$(VERSION)

.PHONY: run test lint bench gpu model

# SCAN and SERIES reach the shell as variables, so that any name is safe.
run: export RUN_SCAN = $(value SCAN)
run: export RUN_SERIES = $(value SERIES)
run: .venv/base
	@$(BIN)/oncontour demo $${RUN_SERIES:+--series "$$RUN_SERIES"} -- $${RUN_SCAN:+"$$RUN_SCAN"}

test: .venv/dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev .venv/nnunet
	$(BIN)/python -m benchmarks.whole_scan --plain
	$(BIN)/python -m benchmarks.whole_scan --plain --paper --rounds 1 ../shared/data/lung-check/LUNG1-003.zip
	$(BIN)/python -m benchmarks.whole_scan --raw ../shared/data/lung-check/LUNG1-001.zip
	PYTHONPATH=.venv/nnunet $(BIN)/python -m benchmarks.nnunet
	$(BIN)/python -m benchmarks.approximations
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.reading
	$(BIN)/python -m benchmarks.receiving
	$(BIN)/python -m benchmarks.job_list
	$(BIN)/python -m benchmarks.model_work
	$(BIN)/python -m benchmarks.concurrency --rounds 2
	$(BIN)/python -m benchmarks.load
	$(BIN)/python -m benchmarks.input_limits

gpu: .venv/dev
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.whole_scan --paper --gpu onnxruntime --gpu torchscript

# The shipped model's network and task, from the start. Its card names the data and the scores.
model: DATA ?= ../shared/data/lung-train
model: VALIDATION_PATIENTS := "HCC-TACE-Seg-007", "HCC-TACE-Seg-009", "LIDC-IDRI-0476", "MSD-06", "MSD-14", \
	"MSD-22", "MSD-34", "MSD-44", "MSD-58", "MSD-60"
model: .venv/dev
	$(BIN)/oncontour train lung-ct-compact --data '$(DATA)' --out out/lung-ct \
		--set data.validation_share=0 --set 'data.left_out=[$(VALIDATION_PATIENTS)]'

# The marker names the version, so that an environment of another Python is replaced.
$(VENV):
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("oncontour needs Python 3.14 or later, and $(PYTHON) is $(VERSION). Set PYTHON to a later one.")'
	$(PYTHON) -m venv --clear .venv
	@touch $@

.venv/base: pyproject.toml $(VENV)
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/dev: pyproject.toml $(VENV)
	$(BIN)/pip install --quiet --editable '.[$(DEV_EXTRAS)]'
	$(BIN)/pip install --quiet --no-deps --group no-deps
	@touch $@ .venv/base

# In a separate directory, and without the dependencies that would replace the pinned torch.
.venv/nnunet: $(VENV) | .venv/dev
	$(BIN)/pip install --quiet --target $@ --no-deps nnunetv2==2.8.1 acvl-utils batchgenerators \
		batchgeneratorsv2 blosc2 cloudpickle connected-components-3d future graphviz imageio joblib \
		lazy-loader msgpack narwhals ndindex numexpr pandas py-cpuinfo scikit-image scikit-learn \
		seaborn threadpoolctl tifffile tqdm yacs
