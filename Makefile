# make demo       build, run the three headline workloads, check them, and print their times
# make test       the Rust, C and Python tests; those that need a GPU are skipped without one
# make test-kernels
#                 of those, only the conformance suite on five emulated cards. It needs Boost.Context
# make lint       rustfmt, clippy, ruff, clang-format and mypy
# make bench      the GPU benchmark: figures, charts and a table in build/bench
# make wheel      a wheel for this machine, in dist/
# make release    the manylinux wheels for x86_64 and aarch64 and for every card, in dist/. It needs micromamba
# make test-gpu   the GPU tests, on the wheel in dist/, with the machine's own Python: no cargo, no network
# make test-cpu   likewise: the quick CPU tests that need no PyTorch
# make sanitize   likewise: compute-sanitizer's four tools, on cases that launch every kernel
# make stress     likewise: the portable plans, PTX alone, 20,000 random cases and a soak of 100,000 calls.
#                 Each also runs alone, as stress-portable, stress-ptx, stress-random and stress-soak
#
# It needs Rust, a C++ compiler and Python, and fetches the rest from PyPI into .venv.

SHELL := bash
PYTHON ?= python3
VENV := $(CURDIR)/.venv
PIP := "$(VENV)/bin/python" -m pip --disable-pip-version-check

GPU := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),.venv/has-gpu)

# A build is for this machine's GPUs. Without one, the demo needs no kernels. The tests need machine code for
# one card, and PTX to see that the kernels still compile for the oldest.
ifeq ($(GPU)$(FERROSTAT_CUDA_ARCHS),)
ifeq ($(MAKECMDGOALS),demo)
export FERROSTAT_CUDA_ARCHS := none
DIST := build/demo
else ifneq ($(filter test test-kernels,$(MAKECMDGOALS)),)
export FERROSTAT_CUDA_ARCHS := 90,75-virtual
DIST := build/test
endif
endif
DIST ?= dist
WHEEL ?= $(DIST)/ferrostat-*_$(shell uname -m).whl

# The other builds share these two folders, so each kernel and each crate is compiled once.
export FERROSTAT_KERNEL_DIR ?= $(CURDIR)/build/kernels
export CARGO_TARGET_DIR ?= $(CURDIR)/target

ifeq ($(filter test-gpu test-cpu sanitize stress%,$(MAKECMDGOALS)),)
export PATH := $(VENV)/bin:$(PATH)
ifeq ($(CUDACXX)$(filter none,$(FERROSTAT_CUDA_ARCHS)),)
NVCC := .venv/cuda
export CUDACXX := $(VENV)/cuda/bin/nvcc
endif
endif

C_SOURCES = $(filter-out %/ferrostat.h,$(shell find bench c_tests examples include kernels tests \
	-regex '.*\.\(c\|h\|cpp\|hpp\|cu\|cuh\)' -not -path '*/build/*'))

STRESS := stress-portable stress-ptx stress-random stress-soak

.PHONY: demo test test-kernels lint bench wheel install unpack test-gpu sanitize stress $(STRESS) freeze clean \
	release release-x86_64 test-cpu
.NOTPARALLEL:

demo: install $(if $(GPU),.venv/has-demo)
	@python -m bench.demo

test: install .venv/has-test .venv/has-torch .venv/has-charts $(GPU) \
		$(if $(filter none,$(FERROSTAT_CUDA_ARCHS)),,test-kernels)
	cargo test --locked
	cmake -S . -B build/cmake -G Ninja -DFERROSTAT_BUILD_TESTS=ON
	cmake --build build/cmake
	ctest --test-dir build/cmake --output-on-failure
	python -m pytest -n auto --maxprocesses 8 --dist loadgroup $(PYTEST_FLAGS)

test-kernels: install .venv/has-test
	$(MAKE) -C tests/kernels --no-print-directory -j $$(nproc)
	FERROSTAT_CARDS=$${FERROSTAT_CARDS:-all} python -m pytest -n auto --maxprocesses 8 --dist worksteal \
		--timeout 600 --timeout-method thread tests/conformance $(PYTEST_FLAGS)

lint: .venv/has-lint .venv/has-build .venv/has-torch .venv/has-charts
	cargo fmt --check
	FERROSTAT_CUDA_ARCHS=none cargo clippy --locked --all-targets -- -D warnings
	ruff check
	ruff format --check
	@clang-format --dry-run --Werror $(C_SOURCES)
	mypy

bench: install .venv/has-charts .venv/has-peers $(GPU)
	python -m bench.measure --output build/bench $(BENCH_FLAGS)
	python -m bench.draw build/bench

wheel: .venv/has-build $(NVCC)
	@rm -f $(DIST)/ferrostat-*.whl
	@echo "Building ferrostat. The first time, that takes some minutes."
	@$(PIP) wheel --quiet --no-deps --no-build-isolation --wheel-dir $(DIST) .

install: wheel
	@$(PIP) install --quiet --no-deps --force-reinstall $(DIST)/ferrostat-*.whl

RELEASE_ARCHS ?= 75,80,86,90,100,120,90-virtual
RELEASE_DIR ?= build/release
BUILD_RELEASE = FERROSTAT_CUDA_ARCHS=$(RELEASE_ARCHS) packaging/build-wheel

release: release-x86_64
	$(BUILD_RELEASE) aarch64 $(RELEASE_DIR) $(DIST)

release-x86_64: .venv/has-build .venv/has-release $(RELEASE_DIR)/environment.yml
	@rm -f $(DIST)/ferrostat-*.whl
	@echo "Building the release. The first time, its kernels take most of an hour of one core."
	$(BUILD_RELEASE) x86_64 $(RELEASE_DIR) $(DIST)

# The copy says what is installed.
$(RELEASE_DIR)/environment.yml: packaging/environment.yml
	@command -v micromamba >/dev/null || { echo "make release needs micromamba on PATH." >&2; exit 1; }
	cmp --silent $< $@ || micromamba create --quiet --yes --prefix "$(abspath $(RELEASE_DIR))/tools" --file $<
	cp $< $@

GPU_PYTEST = env PYTHONPATH="$(CURDIR)/build/site" FERROSTAT_REQUIRE_GPU=1 $(PYTHON) -m pytest -m gpu $(PYTEST_FLAGS)
PARALLEL := -n 8 --dist loadgroup
SANITIZERS ?= memcheck racecheck initcheck synccheck

unpack:
	rm -rf build/site
	$(PYTHON) -m pip install --quiet --no-deps --no-index --target build/site $(WHEEL)

test-gpu: unpack
	$(GPU_PYTEST) $(PARALLEL)

test-cpu: unpack
	PYTHONPATH="$(CURDIR)/build/site" $(PYTHON) -m pytest -n auto -m 'not gpu and not slow' \
		tests/abi tests/arrays tests/conformance $(PYTEST_FLAGS)

sanitize: unpack
	set -e; for tool in $(SANITIZERS); do \
		compute-sanitizer --tool $$tool --target-processes all --error-exitcode 1 \
			$(GPU_PYTEST) tests/conformance/test_every_kernel.py; \
	done

stress: $(STRESS)

stress-portable: unpack
	FERROSTAT_PORTABLE=1 $(GPU_PYTEST) $(PARALLEL)

# PyTorch's own kernels have no PTX, so this takes the conformance suite alone.
stress-ptx: unpack
	CUDA_FORCE_PTX_JIT=1 $(GPU_PYTEST) $(PARALLEL) tests/conformance

stress-random: unpack
	FERROSTAT_RANDOM_CASES=20000 $(GPU_PYTEST) $(PARALLEL) tests/conformance/test_random.py

# It watches the whole GPU's memory, so no other process may use that meanwhile.
stress-soak: unpack
	FERROSTAT_SOAK_CALLS=100000 $(GPU_PYTEST) tests/conformance/test_soak.py

# For a release: records the header's additions, which then cannot be taken back.
freeze:
	$(PYTHON) tests/abi/abi_facts.py > tests/abi/baseline.txt

clean:
	rm -rf build dist target .venv

.venv/ready:
	$(PYTHON) -m venv .venv
	@$(PIP) install --quiet 'pip>=25.1'
	@touch $@

# One of pyproject.toml's dependency groups.
.venv/has-%: pyproject.toml .venv/ready
	@echo "Fetching the $* packages into .venv"
	@$(PIP) install --quiet --group $*
	@touch $@

# NVIDIA's wheels as a toolkit: at a path known beforehand, and with the links that CMake looks for.
.venv/cuda: | .venv/has-nvcc
	@ln -sfn "$$(cd .venv && echo lib/python*/site-packages/nvidia/cu13)" $@
	@ln -sfn lib $@/lib64 && ln -sf libcudart.so.13 $@/lib/libcudart.so
