# Each target sets up its own environment, on the Python version in .python-version.
# Pass options to the gate with ARGS="-n 2".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXPORTERS_VENV := $(VENV)-exporters
TORAX_VENV := $(VENV)-torax
LOWEST_VENV := $(VENV)-lowest
UV_VENV := $(abspath $(VENV)-uv)
UV ?= $(shell uv --version >/dev/null 2>&1 && echo uv || echo "$(UV_VENV)/bin/uv")
INSTALL = "$(UV)" pip install --quiet
PARALLEL := -n auto --dist=worksteal
# Each test process has one core, on which a second BLAS thread only waits.
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

.PHONY: certify test test-browser test-exports test-lowest test-native test-torax lint uv

certify: $(VENV)/.installed-gate
	$(BIN)/pytest verification/ $(ARGS)

test: $(VENV)/.installed-test
	$(ONE_THREAD) $(BIN)/pytest tests -m "not (browser or exporters or native or torax)" $(PARALLEL)
	$(BIN)/pytest verification/ $(ARGS)

# Needs Chromium, Firefox and pdftotext on the path.
test-browser: $(VENV)/.installed-test
	$(BIN)/pytest tests -m browser

# PyTorch takes several gigabytes, so these tests have a separate environment.
test-exports: $(EXPORTERS_VENV)/.installed
	$(EXPORTERS_VENV)/bin/pytest tests -m exporters -rs $(PARALLEL)

# The gate and the table readers, with each dependency at its lower bound in pyproject.toml.
test-lowest: | uv
	"$(UV)" venv --quiet --clear $(LOWEST_VENV)
	$(LOWEST_VENV)/bin/python .ci/lowest.py > $(LOWEST_VENV)/constraints.txt
	$(INSTALL) --python $(LOWEST_VENV) --constraints $(LOWEST_VENV)/constraints.txt \
		--editable '.[all]' --group test
	$(LOWEST_VENV)/bin/pytest tests -m tables
	$(LOWEST_VENV)/bin/pytest verification/ $(ARGS)

# Needs a C compiler, and ONNXRUNTIME_PREFIX set to where conda-forge's onnxruntime-cpp is.
test-native: $(VENV)/.installed-test
	$(BIN)/pytest tests -m native

# TORAX takes about two gigabytes, so these tests have a separate environment.
test-torax: $(TORAX_VENV)/.installed
	$(TORAX_VENV)/bin/pytest tests/test_torax.py

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs uv if it is missing. The `cd` keeps pyenv from requiring the version in .python-version.
uv:
	@"$(UV)" --version >/dev/null 2>&1 || { \
		cd / && $(PYTHON) -m venv --clear "$(UV_VENV)" && "$(UV_VENV)/bin/python" -m pip install --quiet uv; }

$(VENV)/pyvenv.cfg $(EXPORTERS_VENV)/pyvenv.cfg $(TORAX_VENV)/pyvenv.cfg: .python-version | uv
	"$(UV)" venv --quiet --clear $(@D)

$(VENV)/.installed-gate: pyproject.toml $(VENV)/pyvenv.cfg | uv
	$(INSTALL) --python $(VENV) --editable '.[onnx,netcdf]' --group gate
	@touch $@

$(VENV)/.installed-test $(VENV)/.installed-lint: $(VENV)/.installed-%: pyproject.toml $(VENV)/pyvenv.cfg | uv
	$(INSTALL) --python $(VENV) --editable '.[all]' --group $*
	@touch $@

$(EXPORTERS_VENV)/.installed: pyproject.toml $(EXPORTERS_VENV)/pyvenv.cfg | uv
	$(INSTALL) --python $(EXPORTERS_VENV) --editable '.[all]' --group exporters
	@touch $@

$(TORAX_VENV)/.installed: pyproject.toml fixtures/torax/overrides.txt $(TORAX_VENV)/pyvenv.cfg | uv
	$(INSTALL) --python $(TORAX_VENV) --overrides fixtures/torax/overrides.txt \
		--editable '.[onnx]' --group torax
	@touch $@

.NOTPARALLEL:
