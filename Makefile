PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1
export MLFLOW_DISABLE_TELEMETRY := true

# The tests need these without their dependencies, which are telemetry and PyTorch.
BARE := openvino silero-vad tflite-micro

.PHONY: demo test test-slow lint docs api notebooks serving-alone installs arm oldest newest fuzz bench

demo: .venv/installed
	$(BIN)/keras-gated demo
	@echo "            (after . $(BIN)/activate, which puts that command on the PATH)"

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

# New generated cases for so many minutes. FUZZ takes more options, such as `--seed 5 --kinds layers`.
MINUTES ?= 10
fuzz: .venv/installed-dev
	$(BIN)/python -m tests.generated --minutes $(MINUTES) $(FUZZ)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed-dev
	MPLBACKEND=Agg $(BIN)/pytest -q -n 2 docs/check.py

api: .venv/installed-dev
	$(BIN)/python docs/reference.py

notebooks: .venv/installed-dev
	$(BIN)/pytest -q -n 2 notebooks/check.py

# Installs `serving` by itself, and runs a stored export where there is no TensorFlow.
ALONE := build/serving-alone
serving-alone:
	$(PYTHON) -m venv --clear $(ALONE)
	$(ALONE)/bin/pip install -q -c constraints.txt ./serving
	! $(ALONE)/bin/pip show -q tensorflow keras
	cd $(ALONE) && bin/gated-serving inspect $(CURDIR)/tests/stored/steps-1.onnx | grep -q "conv: the compiled kernel"
	cd $(ALONE) && bin/python -c "import numpy; numpy.save('x', numpy.ones((3, 4, 5, 2), 'f'))"
	cd $(ALONE) && bin/gated-serving predict $(CURDIR)/tests/stored/model.onnx x.npy -o y.jsonl
	test $$(wc -l < $(ALONE)/y.jsonl) -eq 3

# The bare kernel's tests on an emulated aarch64. It needs qemu-user-static, and micromamba for Python.
ARM := build/arm
arm: $(ARM)/installed
	PYTHONPATH=$(ARM)/packages qemu-aarch64-static -cpu neoverse-n1 -L $(ARM)/root/aarch64-conda-linux-gnu/sysroot \
		-E LD_LIBRARY_PATH=$(ARM)/root/lib $(ARM)/root/bin/python3.14 \
		-m pytest -q --noconftest -p no:cacheprovider tests/kernel

$(ARM)/installed: constraints.txt | $(BIN)/python
	rm -rf $(ARM) && mkdir -p $(ARM)
	micromamba create -y -q --platform linux-aarch64 -p $(CURDIR)/$(ARM)/root -c conda-forge \
		python=3.14 sysroot_linux-aarch64=2.28 libstdcxx
	$(BIN)/pip install -q -c constraints.txt --target $(ARM)/packages --python-version 3.14 --only-binary :all: \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 numpy llvmlite pytest
	touch $@

PYTHONS ?= $(PYTHON)
PLATFORMS := x86_64-manylinux_2_28 aarch64-manylinux_2_28 aarch64-apple-darwin x86_64-pc-windows-msvc
installs: .venv/installed-dev
	for platform in $(PLATFORMS); do for project in pyproject.toml serving/pyproject.toml; do \
		MACOSX_DEPLOYMENT_TARGET=15 $(BIN)/uv pip compile -q $$project --python-platform $$platform --only-binary :all: \
			> /dev/null || exit 1; \
	done; done
	tests/installs.sh $(PYTHONS)

# The tests on the oldest, or the newest, version of each dependency that pyproject.toml allows.
build/oldest.txt: pyproject.toml | .venv/installed-dev
	rm -f $@
	$(BIN)/uv pip compile -q pyproject.toml --extra all --resolution lowest-direct --no-deps -o $@

oldest: build/oldest.txt
oldest: PINS := -c build/oldest.txt
oldest newest: .venv/installed-dev
	$(BIN)/uv venv -q --clear build/$@
	$(BIN)/uv pip install -q -p build/$@ $(PINS) -e ".[all,dev]"
	$(BIN)/uv pip install -q -p build/$@ -c constraints.txt --no-deps $(BARE)
	build/$@/bin/pytest -q -n 2 --dist loadfile $(TESTS)

bench: .venv/installed-dev $(patsubst %,.peers/%/installed,torch jax torchvision litserve mlserver darts)
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.sweep --seed 6 --chart docs/sweep.png
	$(BIN)/python -m benchmarks.exports
	$(BIN)/python -m benchmarks.serve
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks.tasks
	$(BIN)/python -m benchmarks.flow

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e ".[all,dev]"
	$(BIN)/pip install -q -c constraints.txt --no-deps $(BARE)
	touch $@ .venv/installed

# Each peer lives in an environment of its own, made from benchmarks/peers/NAME.txt.
PEER_PYTHON = $(PYTHON)
.peers/mlserver/installed: PEER_PYTHON = python3.11  # MLServer runs on none after 3.12
.peers/%/installed: benchmarks/peers/%.txt
	$(PEER_PYTHON) -m venv .peers/$*
	.peers/$*/bin/pip install -q -r $<
	touch $@
