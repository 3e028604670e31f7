# Every target installs what it needs: Python packages in .venv, and programs in .tools.
PYTHON ?= python3
# Or each process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin
OLDEST_RAY := 2.51.2
OLDEST := .tools/oldest
NEWEST_PYTHON := 3.14
NEWEST := .tools/python-$(NEWEST_PYTHON)
CLANG := .tools/clang/bin/clang
KERNEL := $(wildcard ray_wds/vision/kernel/*.[ch])
C_FLAGS := -std=c11 -mavx2 -mbmi -mbmi2 -mpopcnt -ffp-contract=off
FUZZ_FLAGS ?= -max_total_time=1800

.PHONY: demo docs test test-quick test-gpu test-install test-newest test-oldest test-oldest-ray lint fuzz tools bench bench-media bench-all

demo: .venv/.demo
	$(BIN)/ray-wds demo

docs: .venv/.dev
	$(BIN)/python docs/make_reference.py

# The tests on Ray share one cluster, which needs the cores to itself.
test: .venv/.dev
	$(BIN)/pytest -n 2 -m "not ray"
	$(BIN)/pytest -m ray

test-quick: .venv/.dev
	$(BIN)/pytest -n 2 -m "not ray and not slow"

# What only a GPU can show. Without one, both commands say so and succeed.
test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu tests/gpu
	$(BIN)/python -m benchmarks.gpu

test-install: .venv/.dev
	tests/install.sh $(BIN)/python

# Each `>=` in pyproject.toml becomes `==`, so a bound that cannot be installed is an error.
test-oldest: $(OLDEST)/bin/uv
	grep -oE '"[^"]+>=[^"]+"' pyproject.toml | grep -v hatchling | tr -d '"' | sed 's/>=/==/' > $(OLDEST)/bounds.txt
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --constraint $(OLDEST)/bounds.txt --editable '.[dev]'
	$(OLDEST)/bin/python -m pytest -m "not ray" $(TESTS)

# All tests, on the newest Python that torch and Ray support and the newest of each dependency.
test-newest: .venv/.dev $(NEWEST)/bin/python
	$(BIN)/uv pip install --quiet --upgrade --python $(NEWEST)/bin/python --editable '.[dev]'
	$(NEWEST)/bin/python -m pytest -n 2 -m "not ray" $(TESTS)
	$(NEWEST)/bin/python -m pytest -m ray $(TESTS)

test-oldest-ray: .venv/.dev .tools/ray-$(OLDEST_RAY)
	PYTHONPATH=$(CURDIR)/.tools/ray-$(OLDEST_RAY) $(BIN)/pytest -m core \
		tests/launch/tune/test_adapter.py tests/launch/test_ray_contract.py \
		tests/launch/hosts/test_trainer.py tests/launch/tune/test_tune.py \
		tests/launch/tune/test_elastic.py tests/cli/test_extending.py

lint: .venv/.dev .tools/clang/.done
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(CLANG)-format --dry-run --Werror $(KERNEL) tests/vision/fuzz.c
	$(CLANG) $(C_FLAGS) -fsyntax-only -Wall -Wextra -Wshadow -Wpedantic -Werror $(filter %.c,$(KERNEL))

# The inputs that it finds stay in .tools/fuzz/corpus, and one that fails lands beside that folder.
fuzz: .venv/.dev .tools/fuzz/fuzzer
	$(BIN)/python -m tests.support.jpegs .tools/fuzz/corpus
	cd .tools/fuzz && ./fuzzer corpus -max_len=8192 -timeout=10 -print_final_stats=1 $(FUZZ_FLAGS)

.tools/fuzz/fuzzer: $(KERNEL) tests/vision/fuzz.c .tools/clang/.done
	mkdir -p $(@D)
	$(CLANG) $(C_FLAGS) -g -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
		-DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION $(filter %.c,$^) -o $@

# The servers for the tests: rclone's for S3, and Microsoft's emulator for Azure.
tools: .tools/conda/.done .tools/azurite/.done

bench: .venv/.dev .tools/peers
	.tools/peers/bin/python -m benchmarks.loaders

bench-media: .venv/.dev .tools/peers .tools/ffmpeg/.done
	LD_LIBRARY_PATH=$(CURDIR)/.tools/ffmpeg/lib .tools/peers/bin/python -m benchmarks.media

bench-all: bench bench-media
	$(foreach name,against_release overhead large_models scale costs fetching ranges stores views joins mapping sweep sweep_cache elastic faults two_hosts fashion_mnist,$(BIN)/python -m benchmarks.$(name) &&) true

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo .venv/.dev: .venv/.%: pyproject.toml hatch_build.py $(KERNEL) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

.tools/ray-$(OLDEST_RAY): | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ ray==$(OLDEST_RAY)

$(OLDEST)/bin/uv:
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet uv

$(NEWEST)/bin/python:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(NEWEST) --channel conda-forge python=$(NEWEST_PYTHON)

.tools/conda/.done:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge rclone
	touch $@

.tools/ffmpeg/.done:  # for torchcodec, a peer
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge ffmpeg=7
	touch $@

.tools/azurite/.done:
	command -v npm > /dev/null || micromamba create --quiet --yes --prefix $(CURDIR)/.tools/node --channel conda-forge nodejs=22
	PATH="$(CURDIR)/.tools/node/bin:$$PATH" npm install --prefix $(@D) --silent --no-audit --no-fund --ignore-scripts azurite@3.35.0
	touch $@

.tools/clang/.done:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge \
		clang=19 clang-format=19 compiler-rt=19 clangxx=19
	touch $@

# The peers get an environment of their own, which sees the project's so that torch is shared.
.tools/peers: | .venv/.dev
	$(BIN)/python -m venv $@
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$($@/bin/python -c 'import site; print(site.getsitepackages()[0])')/project.pth"
	$@/bin/pip install --quiet scikit-image
	-$@/bin/pip install --quiet albumentations
	-$@/bin/pip install --quiet litdata
	-$@/bin/pip install --quiet --no-deps torchcodec
	-$@/bin/pip install --quiet turboloader
	-$@/bin/pip install --quiet nvidia-dali-cuda130
