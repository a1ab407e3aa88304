# `make demo`, `make test` and `make benchmark` install what they need into .venv.
# CUDA=cuda13 takes CUDA 13's libraries in place of CUDA 12's, and CUDA= takes none.
VENV ?= .venv
CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda12)

# The Python of .python-version, or else the user's own. Within this folder pyenv would hide the user's.
WANTED := $(shell cat .python-version)
WHERE := -c 'import sys; print(sys.executable)'
PYTHON ?= $(shell PYENV_VERSION=$(WANTED) python$(WANTED) $(WHERE) 2>/dev/null || (cd / && python3 $(WHERE)))

RUN := $(VENV)/bin/python
INSTALLED := $(VENV)/installed-$(or $(CUDA),cpu)
# pyuvdata has no build for Python 3.15.
EXTRAS = plot,flax,pallas$(shell $(RUN) -c 'import sys; print(",uvh5" * (sys.version_info < (3, 15)))')$(CUDA:%=,%)

.PHONY: demo test sanitize benchmark lint install

demo: install
	$(RUN) examples/image_sky.py $(ARGS)

# The large tests each need most of a GPU's memory, so they run alone.
test: install
	$(RUN) -m pytest -q -n auto --maxprocesses 4 $(if $(CUDA),-m 'not large') $(ARGS)
	$(if $(CUDA),$(RUN) -m pytest -q -m large)

# Each buffer gets an allocation of its own, so that an access past its end is seen.
sanitize: install
	for tool in memcheck racecheck; do XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool $$tool \
	  --target-processes application-only --error-exitcode 1 --report-api-errors no --kernel-name kns=jaxdsp \
	  $(RUN) -m pytest -q -m ragged -k cuda || exit 1; done

benchmark: install
	$(RUN) -m benchmarks $(ARGS)

lint: install
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy

install: $(INSTALLED)

$(RUN):
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 12) and "jaxdsp needs Python 3.12 or newer: make PYTHON=...")'
	"$(PYTHON)" -m venv $(VENV)

$(INSTALLED): pyproject.toml setup.py ffi/launcher.cc ffi/arguments.h ffi/kernels/batch.cuh | $(RUN)
	$(RUN) -m pip install -q 'pip>=25.1'
	$(RUN) -m pip install -q -e '.[$(EXTRAS)]' --group test --group test-data --group lint
	@touch $@
