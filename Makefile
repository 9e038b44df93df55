PYTHON ?= python3
GPU_PYTHON := $(shell command -v $(PYTHON))
VENV := .venv
BIN := $(VENV)/bin
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
FUZZ_SECONDS ?= 30
CXX_FILES = $(shell find engine bindings examples -name '*.cpp' -o -name '*.h')
# Each has an environment of its own, because their pins conflict. OpenFL stops at Python 3.12.
FRAMEWORKS = nvflare $(shell $(PYTHON) -c 'import sys; print("openfl" * (sys.version_info < (3, 13)))')
# A suite is one pytest process, so that its tests share its imports. The longest go first.
SUITES = suite-torch suite-e2e suite-flower $(addprefix suite-keras-on-,tensorflow jax torch) suite-unit \
	$(FRAMEWORKS:%=suite-%) $(addprefix suite-,$(filter-out torch flower keras nvflare openfl,$(notdir $(wildcard tests/integration/*))))
SIDE_BY_SIDE = OMP_NUM_THREADS=1 $(MAKE) --no-print-directory -j $(JOBS) --keep-going --output-sync=target
PYTEST = $(BIN)/python -m pytest -q
OFFLINE = $(BIN)/python tests/helpers/offline.py
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo install quick test test-setup test-engine test-neon test-python sanitize fuzz lint tidy format bench gpu clean
.PHONY: engine fuzz-engine fuzz-python dist test-dist test-versions

demo: install
	$(BIN)/firstfault run examples/digits.py; test $$? = 3

$(VENV)/.tools: requirements-build.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r $<
	touch $@

# uv takes a fraction of pip's time, but knows nothing of a mirror that is set up for pip.
$(VENV)/.ready: requirements-dev.txt | $(VENV)/.tools
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r $< || \
		$(BIN)/python -m pip install --quiet -r $<
	touch $@

engine: $(VENV)/.tools
	cmake -S engine -B build/engine -G Ninja -DCMAKE_BUILD_TYPE=Release -DFIRSTFAULT_TESTS=ON \
		-DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DCMAKE_INSTALL_MESSAGE=NEVER --log-level=WARNING
	MAKEFLAGS= cmake --build build/engine --target firstfault_engine
	cmake --install build/engine --prefix build/installed

# The type checker and the frameworks' own environments find the extension in src/.
# Under PYTHONDONTWRITEBYTECODE, every process of every test would otherwise compile the package again.
install:
	$(MAKE) --no-print-directory -j 2 $(VENV)/.ready engine
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable . --config-settings=build-dir=build/python \
		--config-settings=cmake.define.FIRSTFAULT_ENGINE=$(CURDIR)/build/installed
	install build/python/_extension.pyi build/python/_extension.*.so src/firstfault/_native
	$(BIN)/python -m compileall -q src

test: test-setup
	$(SIDE_BY_SIDE) $(SUITES) test-engine test-neon

# Beforehand, because make would start a suite that has to wait for something after all the others.
test-setup: install
	$(SIDE_BY_SIDE) build/triton/.ready $(FRAMEWORKS:%=build/frameworks/%/.ready)

test-python: test-setup
	$(SIDE_BY_SIDE) $(SUITES)

quick: install
	OMP_NUM_THREADS=1 $(PYTEST) -n $(JOBS) -m quick tests/unit tests/e2e tests/integration/torch

test-engine: engine
	cmake --build build/engine
	ctest --test-dir build/engine --output-on-failure -j $(JOBS)

test-neon: $(VENV)/.tools
	engine/tests/neon.sh build/neon

sanitize: $(VENV)/.tools
	engine/tests/sanitize.sh build/address address,undefined
	engine/tests/sanitize.sh build/thread thread

fuzz: fuzz-engine fuzz-python

fuzz-engine: $(VENV)/.tools
	engine/fuzz/run.sh build/fuzz $(FUZZ_SECONDS)

build/atheris/.ready: | $(VENV)/.ready
	$(BIN)/python -m pip install --quiet --upgrade --target $(@D) atheris
	touch $@

fuzz-python: install build/atheris/.ready
	for name in $$($(BIN)/python tests/helpers/parsers.py); do \
		PYTHONPATH=build/atheris $(BIN)/python tests/helpers/parsers.py $$name build/fuzz/corpus/$$name -verbosity=0 \
			-max_total_time=$(FUZZ_SECONDS) -timeout=10 -artifact_prefix=build/fuzz/$$name- || exit; \
	done

build/frameworks/%/.ready: tests/integration/%/requirements.txt | $(VENV)/.ready
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --no-deps -r $< || \
		$(BIN)/python -m pip --python $(@D)/bin/python install --quiet --no-deps --no-compile -r $<
	touch $@

# PyTorch imports Triton wherever it finds it, so only the tests of the kernel have it on their path.
build/triton/.ready: tests/integration/torch/device/requirements-triton.txt | $(VENV)/.ready
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --upgrade --target $(@D) -r $<
	touch $@

suite-torch: build/triton/.ready
suite-flower suite-rl: PYTEST = $(OFFLINE) $(BIN)/python -m pytest -q

suite-%:
	$(PYTEST) tests/integration/$*

suite-keras-on-%:
	KERAS_BACKEND=$* $(PYTEST) tests/integration/keras

$(FRAMEWORKS:%=suite-%): suite-%: build/frameworks/%/.ready
	PYTHONPATH=$(CURDIR)/src PYTHONDONTWRITEBYTECODE= $(OFFLINE) $(<D)/bin/python -m pytest -q tests/integration/$*

suite-unit:
	tests/unit/report/formats/chromium.sh
	$(PYTEST) tests/unit

suite-e2e:
	$(PYTEST) tests/e2e

build/release/.ready: tests/e2e/release/requirements-tools.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@

# `build` makes the wheel from the sdist, so a file that the sdist lacks is an error here.
dist: build/release/.ready
	rm -rf dist build/unrepaired
	build/release/bin/python -m build --outdir build/unrepaired
	PATH="$(CURDIR)/build/release/bin:$$PATH" auditwheel repair --wheel-dir dist build/unrepaired/*.whl
	cp build/unrepaired/*.tar.gz dist

test-dist: dist $(VENV)/.ready
	$(PYTEST) tests/e2e/release/check_*.py

# The environments in docs/install.md. Choose some with VERSIONS="3.12-newest 3.10-2.4.0".
VERSIONS ?= $(basename $(notdir $(wildcard tests/e2e/release/versions/*.txt)))
test-versions: install
	status=0; for name in $(VERSIONS); do tests/e2e/release/versions.sh $$name $(VERSION_TESTS) || status=1; done; exit $$status

lint: install
	ruff check .
	ruff format --check .
	mypy
	lint-imports
	clang-format --dry-run --Werror $(CXX_FILES)

tidy: install test-engine
	find engine -name '*.cpp' | xargs -P $(JOBS) -n 4 clang-tidy --quiet -p build/engine
	find bindings -name '*.cpp' | xargs -P $(JOBS) -n 2 clang-tidy --quiet -p build/python

format: $(VENV)/.ready
	ruff check --quiet --fix-only .
	ruff format --quiet .
	clang-format -i $(CXX_FILES)

build/rivals/.ready build/libraries/.ready: build/%/.ready: benchmarks/requirements-%.txt | $(VENV)/.ready
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --upgrade --target $(@D) -r $<
	touch $@

bench: install build/rivals/.ready build/libraries/.ready
	status=0; for benchmark in benchmarks/bench_*.py; do $(BIN)/python $$benchmark || status=1; done; exit $$status

# In the caller's own environment, as that is the one whose PyTorch was built for the GPU.
gpu:
	$(GPU_PYTHON) benchmarks/gpu.py $(GPU_OPTIONS)

clean:
	rm -rf build dist $(VENV)
