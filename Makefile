# Each target sets up what it needs in $(VENV). Only Python 3.11 or later has to be there already.
PYTHON ?= python3
VENV ?= .venv
MODELS ?= build/models
LIBRARIES ?= build/libraries
BIN := $(VENV)/bin

.PHONY: demo test test-downloads test-platforms test-emulated test-libraries test-export test-dotnet lint tables models bench bench-libraries bench-generation clean

demo: $(VENV)/.octavo
	@$(BIN)/octavo demo

test: $(VENV)/.test
	$(BIN)/pytest $(ARGS)

# The examples that fetch a model from the Hugging Face Hub.
test-downloads: $(VENV)/.test $(VENV)/.examples
	$(BIN)/pytest -m download $(ARGS)

# The x86 targets above AVX2, in an emulator. .ci/emulated lists the variables.
test-emulated: NAMES = minilm-dynamic mobilenetv2-qdq smollm-q4-gqa
test-emulated: models $(VENV)/.test $(VENV)/.emulator
	MODELS=$(MODELS) .ci/emulated $(BIN)/python $(ARGS)

# Other Pythons, the lowest versions allowed, and Windows under Wine. PLATFORMS picks some of them.
test-platforms:
	PYTHON=$(PYTHON) .ci/platforms $(PLATFORMS) -- $(ARGS)

# Real libraries that sit on ONNX Runtime, run unedited on it and on octavo.
test-libraries: $(LIBRARIES)/.ready
	LIBRARIES_FOLDER=$(LIBRARIES)/data $(LIBRARIES)/bin/pytest tests/libraries $(ARGS)

# Exported libraries under valgrind, QEMU and Wine. docs/export.md lists Debian's packages for them.
test-export: $(VENV)/.test
	mkdir -p build
	WINEPREFIX=$(abspath build/wine) $(BIN)/pytest -m toolchain tests/export/test_c.py $(ARGS)

# The exported C# sources. Unless DOTNET_ROOT names an SDK, micromamba installs one.
DOTNET_ROOT ?= build/dotnet/lib/dotnet
test-dotnet: $(VENV)/.test | $(DOTNET_ROOT)
	DOTNET_ROOT=$(abspath $(DOTNET_ROOT)) $(BIN)/pytest -m toolchain tests/export/test_dotnet.py $(ARGS)

build/dotnet/lib/dotnet:
	micromamba create --yes --quiet --prefix $(abspath build/dotnet) --channel conda-forge dotnet-sdk

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The pages of the docs and the type stubs that come from the tables of operators and of tensor operations.
tables: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python -m support.tables
	PYTHONPATH=tests $(BIN)/python -m support.stubs

# Fourteen real models, 3.6 GB in all. NAMES picks some; those that exist are kept.
models: $(VENV)/.bench
	$(BIN)/python -m benchmarks.make_models $(MODELS) $(NAMES)

bench: models
	$(BIN)/python -m benchmarks.race $(MODELS) $(ARGS) --json build/race.json
	$(BIN)/python -m benchmarks.publish $(MODELS) build/race.json

bench-libraries: $(LIBRARIES)/.ready
	$(LIBRARIES)/bin/python -m benchmarks.libraries $(LIBRARIES)/data $(ARGS)

# llama.cpp is compiled for this processor, which needs a C++ compiler and some minutes.
bench-generation:
	$(PYTHON) -m venv build/llama
	build/llama/bin/pip install --quiet --no-binary llama-cpp-python --editable '.[bench,generation,llama]'
	build/llama/bin/python -m benchmarks.verify_generation
	build/llama/bin/python -m benchmarks.language_models build/language-models
	build/llama/bin/python -m benchmarks.generation build/language-models/smollm
	build/llama/bin/python -m benchmarks.generation build/language-models/llama-1b --lengths 128 1000
	build/llama/bin/python -m benchmarks.drafting build/language-models/smollm

clean:
	rm -rf $(VENV) build dist

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.octavo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(LIBRARIES)/.ready: pyproject.toml $(wildcard benchmarks/libraries/*.txt)
	$(PYTHON) -m venv $(LIBRARIES)
	$(LIBRARIES)/bin/pip install --quiet --editable . -r benchmarks/libraries/requirements.txt
	$(LIBRARIES)/bin/pip install --quiet --no-deps -r benchmarks/libraries/without-dependencies.txt
	@touch $@

# A stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
