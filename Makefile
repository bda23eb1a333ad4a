# Each target sets up what it needs, in the virtual environment VENV.
PYTHON ?= python3
VENV ?= .venv
DIST ?= dist
WORKERS ?= 2
PYTEST_ARGS ?=

BIN := $(VENV)/bin
STAGED := build/wheels
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
IS_ARM := $(filter aarch64 arm64,$(shell uname -m))
PLUGINS := $(notdir $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml)))
FOR_THIS_MACHINE := $(filter $(PLUGINS),onednn_like \
	$(if $(IS_ARM),arm) \
	$(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),cuda))
COMPILED := $(if $(IS_ARM),arm,onednn_like)
TYPED := core $(wildcard plugins/*/plugdnn_* examples/*.py examples/*/plugdnn_* docs/*.py)
TYPED := $(filter-out %.egg-info,$(TYPED)) $(wildcard benchmarks/*.py)
# These folders of benchmarks have scripts of the same names, so mypy reads them apart.
BENCHMARKED := arm cuda x86
# The folders whose C and CUDA files clang-format checks.
C_FOLDERS := benchmarks plugins/cuda plugins/arm plugins/cpu_common plugins/onednn_like tests/onednn_like
C_FILES = $(shell find $(C_FOLDERS) -name build -prune -o \
	\( -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' \) -print)
# With these, the tests emulate the instruction sets that this CPU lacks, and try a second compiler.
EMULATORS := $(if $(IS_ARM),,libsimde-dev clang qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
APT := $(if $(filter 0,$(shell id -u)),,sudo -n) env DEBIAN_FRONTEND=noninteractive apt-get -qq

# Runs a command under a heading that says what it is.
shown = printf '\n$$ %s\n' "$(1)" && $(1)

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: run test lint format docs wheels emulators clean
.SECONDEXPANSION:

run: $(VENV)/.example $(FOR_THIS_MACHINE:%=$(VENV)/.plugin-%)
	@$(call shown,$(BIN)/plugdnn algos)
	@$(call shown,$(BIN)/plugdnn plugins)
	@$(call shown,$(BIN)/python examples/quickstart.py --device $(DEVICE))
# `plugdnn plugins` has then said why a GPU cannot be used, if one cannot.
run: DEVICE ?= $(shell $(BIN)/plugdnn explain ic1oc1 --device cuda >/dev/null 2>&1 \
	&& echo cuda || echo cpu)

# Files keep their order, so the long ARM tests start first. Idle OpenMP threads must not spin on
# a core that another worker needs.
test: lint emulators
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest \
		--numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

lint: $(VENV)/.dev $(PLUGINS:%=$(VENV)/.plugin-%)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	PYTHONPATH=examples/plugin $(BIN)/lint-imports --no-cache
	$(BIN)/mypy $(TYPED)
	set -e; for device in $(BENCHMARKED); do MYPYPATH=benchmarks $(BIN)/mypy benchmarks/$$device; done

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(C_FILES)

docs: $(PLUGINS:%=$(VENV)/.plugin-%)
	$(BIN)/python docs/list_algorithms.py

emulators:
	@test -z "$(EMULATORS)" || dpkg -s $(EMULATORS) >/dev/null 2>&1 || { \
		$(APT) update; $(APT) install -y --no-install-recommends $(EMULATORS) >/dev/null; } || \
		echo "Some tests will be skipped. On Debian, run: sudo apt-get install $(EMULATORS)"

# `build` makes each wheel from its sdist, which proves that the sdist is whole.
# Outside CI, a machine that cannot get the cross compiler (status 69) goes without the aarch64 wheel.
# auditwheel tags a wheel with the oldest glibc that has all its symbols. The other CPU's plugin is
# built without kernels, so it gets this CPU's tag: as `any`, pip would take it where it needs them.
wheels: $(VENV)/.packaging
	rm -rf $(STAGED)
	set -e; for source in . $(PLUGINS:%=plugins/%) plugins/cuda/cu12; do \
		$(BIN)/python -m build --outdir $(STAGED) $$source; done
	$(BIN)/wheel tags --remove --platform-tag manylinux_2_17_$(shell uname -m) \
		$(STAGED)/plugdnn_$(if $(IS_ARM),onednn_like,arm)-*-any.whl
	$(if $(IS_ARM),,PYTHON=$(abspath $(BIN)/python) plugins/arm/cross/build-wheel $(STAGED) || \
		test $$?$$CI = 69)
	set -e; for wheel in $(STAGED)/*-linux_*.whl; do \
		PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir $(DIST) $$wheel; rm $$wheel; done
	mv $(STAGED)/* $(DIST)

clean:
	rm -rf build dist plugins/*/build .mypy_cache .ruff_cache .pytest_cache .hypothesis

$(BIN)/python:
	@echo "Creating the virtual environment $(VENV)"
	@$(PYTHON) -m venv $(VENV)

$(VENV)/.example: pyproject.toml | $(BIN)/python
	@echo "Installing the core, and what the examples need"
	@$(PIP) --no-compile --editable ".[example]"
	@touch $@

$(VENV)/.dev: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(PIP) --editable ".[example,plot]" --requirement requirements-dev.txt
	touch $@

$(VENV)/.packaging: | $(BIN)/python
	$(PIP) build "wheel>=0.40" "auditwheel>=6.4" patchelf
	touch $@

# A plugin is built again when its C or its build files change.
native = $(shell find plugins/$(1) $(wildcard plugins/cpu_common) -name build -prune -o \
	\( -name '*.[ch]' -o -name '*.in' -o -name '*build*.py' -o -name setup.py \) -print)
$(VENV)/.plugin-%: plugins/%/pyproject.toml $$(call native,$$*) | $(VENV)/.example
	@echo "Installing plugins/$*$(if $(filter $*,$(COMPILED)),. Compiling its kernels takes a minute or two)"
	@$(PIP) --editable plugins/$*
	@touch $@
