# Every target installs what it needs: Python packages in .venv, and programs in .tools.
PYTHON ?= python3
BIN := .venv/bin
OLDEST_RAY := 2.51.2
OLDEST := .tools/oldest

.PHONY: demo test test-quick test-oldest test-oldest-ray lint tools bench bench-all

demo: .venv/.demo
	$(BIN)/ray-wds demo

# The tests on Ray share one cluster, which needs the cores to itself.
test: .venv/.dev
	$(BIN)/pytest -n 2 -m "not ray"
	$(BIN)/pytest -m ray

test-quick: .venv/.dev
	$(BIN)/pytest -n 2 -m "not ray and not slow"

# Each `>=` in pyproject.toml becomes `==`, so a bound that cannot be installed is an error.
test-oldest: $(OLDEST)/bin/uv
	grep -oE '"[^"]+>=[^"]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/' > $(OLDEST)/bounds.txt
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --constraint $(OLDEST)/bounds.txt --editable '.[dev]'
	$(OLDEST)/bin/python -m pytest -m "not ray" $(TESTS)

test-oldest-ray: .venv/.dev .tools/ray-$(OLDEST_RAY)
	PYTHONPATH=$(CURDIR)/.tools/ray-$(OLDEST_RAY) $(BIN)/pytest -m core \
		tests/launch/tune/test_adapter.py tests/launch/test_ray_contract.py \
		tests/launch/hosts/test_trainer.py tests/launch/tune/test_tune.py

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The S3 server for the tests, and the JPEG library that the image path uses if it is there.
tools: .tools/conda/.done

bench: .venv/.dev .tools/peers
	.tools/peers/bin/python -m benchmarks.loaders

bench-all: bench
	$(foreach name,against_release overhead scale costs fetching ranges views sweep faults fashion_mnist,$(BIN)/python -m benchmarks.$(name) &&) true

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

.tools/ray-$(OLDEST_RAY): | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ ray==$(OLDEST_RAY)

$(OLDEST)/bin/uv:
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet uv

.tools/conda/.done:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge rclone 'libjpeg-turbo>=3.1'
	touch $@

# The peers get an environment of their own, which sees the project's so that torch is shared.
.tools/peers: | .venv/.dev
	$(BIN)/python -m venv $@
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$($@/bin/python -c 'import site; print(site.getsitepackages()[0])')/project.pth"
	$@/bin/pip install --quiet scikit-image matplotlib
	-$@/bin/pip install --quiet litdata
	-$@/bin/pip install --quiet nvidia-dali-cuda130
