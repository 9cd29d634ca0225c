# Every target but test-gpu sets up its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
SOURCES := setup.py $(shell find include treespec -name '*.[ch]' -o -name '*.pyx' -o -name '*.pxd')
PROMPT := Repeat this text word for word: A drafter guesses how the text goes on. The \
	target model checks all of the guesses in one forward pass, and keeps the longest run that it \
	would have written itself. The output is the same as before, and it arrives sooner.

.PHONY: demo test test-long test-oldest test-sglang sweep lint sanitize package test-gpu bench bench-model asv fuzz dev

demo: $(VENV)/.hf $(VENV)/.built
	$(BIN)/treespec generate --compare "$(PROMPT)"

dev: $(VENV)/.dev $(VENV)/.built $(VENV)/torchao

test: dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile -m 'not long'

# What CI has no time for.
test-long: dev $(VENV)/long $(VENV)/clients
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m long
	BAD_INPUTS=150 $(MAKE) sanitize
	$(MAKE) test-oldest
	FROM_GIT=1 $(MAKE) package

# The loop on the oldest transformers. It cannot read Qwen's MTP layer, be an oracle for any, or
# give the last layer's output before the final norm.
OLDEST_TESTS ?= tests/hf tests/engine tests/heads tests/targets tests/decode -n 2 --dist loadfile
test-oldest: dev $(VENV)/oldest
	OMP_NUM_THREADS=1 PYTHONPATH=$(abspath $(VENV))/oldest $(BIN)/pytest -q $(OLDEST_TESTS) \
		-k 'not (mtp and (test_logits or qwen)) and not (last and layer)'

$(VENV)/oldest: | $(BIN)/python
	$(BIN)/pip install -q --no-deps --target $@ transformers==5.19.0

# transformers imports it wherever it is installed, which would slow every test's start.
$(VENV)/torchao: | $(BIN)/python
	$(BIN)/pip install -q --no-deps --target $@ torchao==0.18.0

# What only the long tests import. llama.cpp is built from source, in a few minutes.
$(VENV)/long: | $(BIN)/python
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(BIN)/pip install -q --no-deps --target $@ \
		--no-binary llama-cpp-python llama-cpp-python==0.3.38 diskcache gguf==0.19.0 \
		jax==0.10.2 jaxlib==0.10.2 opt_einsum mlx==0.32.5 mlx-cpu==0.32.5

# The server's clients, for the long tests. lm-eval gets only what its API models import.
$(VENV)/clients: | $(BIN)/python
	$(BIN)/pip install -q --target $@ langchain-openai==1.8.11 openai-agents==0.30.0 aiohttp \
		more_itertools
	$(BIN)/pip install -q --no-deps --target $@ lm-eval==0.4.13

# The real SGLang on the CPU. Its wheel is for Python 3.12 and CUDA, and runs without its binaries.
SGLANG := build/sglang
test-sglang: $(SGLANG)/.ready
	$(SGLANG)/bin/pip install -q --no-build-isolation -e .
	PATH="$(abspath $(SGLANG))/bin:$$PATH" pytest -q -s --confcutdir tests/sglang tests/sglang

$(SGLANG)/.ready: tests/sglang/requirements.txt
	$(PYTHON) -m venv $(SGLANG)
	$(SGLANG)/bin/pip install -q -r $<
	$(SGLANG)/bin/pip install -q --no-deps xgrammar==0.2.9 compressed-tensors==0.18.0 \
		openai-harmony==0.0.4
	$(SGLANG)/bin/pip download -q --no-deps --only-binary :all: --python-version 3.12 \
		--platform manylinux_2_34_x86_64 -d $(SGLANG) sglang==1.0.1
	$(SGLANG)/bin/python -c 'import site, sys, zipfile; wheel = zipfile.ZipFile(sys.argv[1]); \
		wheel.extractall(site.getsitepackages()[0], \
		[name for name in wheel.namelist() if not name.endswith(".so")])' $(SGLANG)/sglang-*.whl
	touch $@

sweep: dev
	$(BIN)/python -m tests.hf.sweep

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	PATH="$(BIN):$$PATH" cython-lint $$(find treespec tests bench -name '*.pyx' -o -name '*.pxd')
	$(BIN)/mypy
	$(BIN)/stubtest --mypy-config-file .ci/stubtest.ini --allowlist .ci/stubtest.allow \
		$$(find treespec -name '*.pyi' | sed 's/[.]pyi$$//' | tr / .)

# The compiled code's tests on a bounds-checked build under ASan and UBSan, in a copy of the sources.
sanitize: dev
	mkdir -p build/sanitize
	tar -c --exclude='*.so' --exclude=__pycache__ setup.py pyproject.toml README.md LICENSE \
		include treespec tests bench | tar -x -C build/sanitize
	cd build/sanitize && TREESPEC_SANITIZE=1 $(BIN)/python setup.py -q build_ext --inplace
	cd build/sanitize && $(BIN)/python -m tests.sanitized -m pytest -q --capture=sys \
		-m 'not (kernels or large or builds)' tests/core tests/cpu tests/drafters \
		tests/planning tests/fuzz tests/hardening tests/formats/test_layouts.py

package: dev
	bash .ci/package $(BIN)/python

# Works offline, in a Python that has the packages which docs/engines.md lists.
GPU_PARTS := doctor kernels ops calls models graphs engine heads steps costs memcheck racecheck
.PHONY: gpu-build $(addprefix test-gpu-,$(GPU_PARTS))
test-gpu: gpu-build
	@$(PYTHON) -m bench.gpu_report

$(addprefix test-gpu-,$(GPU_PARTS)): test-gpu-%: gpu-build
	@$(PYTHON) -m bench.gpu_report $*

gpu-build:
	$(PYTHON) -c 'import torch, sys; torch.cuda.is_available() or sys.exit("torch finds no GPU")'
	$(PYTHON) setup.py -q build_ext --inplace

bench: dev
	$(BIN)/python -m bench.ratios

bench-model: dev
	$(BIN)/python -m bench.end_to_end --generate --drafters lookup --grounded 1
	$(BIN)/python -m bench.kernels
	$(BIN)/python -m bench.steps
	$(BIN)/python -m bench.batches
	$(BIN)/python -m bench.serving
	$(BIN)/python -m bench.agent
	$(BIN)/python -m bench.hybrids
	$(BIN)/python -m bench.media

asv: dev
	$(BIN)/asv machine --yes
	$(BIN)/asv run 'HEAD^!'
	$(BIN)/asv publish

FUZZ_SECONDS ?= 600
fuzz: dev
	$(BIN)/pip install -q atheris
	for parser in shape choices files; do \
		$(BIN)/python -m tests.fuzz $$parser -max_total_time=$(FUZZ_SECONDS) || exit; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.hf $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q torch==2.13.0 Cython 'setuptools>=77' -e '.[$*]'
	$(if $(filter dev,$*),$(BIN)/pip install -q --no-deps speculators==0.9.0 hs-connectors==0.9.0)
	touch $@ $(VENV)/.built

$(VENV)/.built: $(SOURCES)
	$(BIN)/python setup.py -q build_ext --inplace
	touch $@
