BIN := .venv/bin
# uv provides the interpreter in .python-version. If it is not on PATH, it is installed under build/.
UV := $(or $(shell command -v uv),$(CURDIR)/build/uv/bin/uv)
INSTALL := $(UV) pip install --quiet --python .venv

.PHONY: demo test lint test-install test-lowest test-tdmpc2 test-cases test-gpt2 test-vjepa2 test-sheeprl calibrate zoo bench browser

demo: .venv/base
	$(BIN)/worldprobe demo --out demo-report

test: lint browser
	$(BIN)/pytest -n 2 --dist worksteal

test-install: | $(UV)
	UV=$(UV) scripts/test_install.sh

test-lowest: | $(UV)
	UV=$(UV) scripts/test_lowest.sh

# Set TDMPC2_SOURCE to a checkout of nicklashansen/tdmpc2.
test-tdmpc2: .venv/dev
	$(BIN)/pytest -m heavy tests/test_libraries.py -k tdmpc2

test-cases: .venv/dev
	$(BIN)/pytest -n 2 -m heavy tests/test_trained_agents.py tests/test_causes.py tests/test_backends.py tests/test_examples.py tests/test_docs.py tests/test_real_logs.py tests/test_scale.py tests/test_subspaces.py tests/test_zoo.py -k 'not sheeprl'

test-gpt2: .venv/dev
	$(INSTALL) -e '.[reference]'
	$(BIN)/pytest -m heavy tests/test_gpt2.py

# It downloads a checkpoint of 1.3 GB.
test-vjepa2: .venv/dev
	$(INSTALL) -e '.[reference]'
	$(BIN)/python scripts/probe_vjepa2.py

calibrate: .venv/dev
	$(BIN)/python scripts/calibrate_lab.py
	$(BIN)/python scripts/calibrate_claims.py
	$(BIN)/python scripts/calibrate_parameters.py
	$(BIN)/python scripts/calibrate_mechanisms.py

# sheeprl does not run on Python 3.14, so it has its own environment.
test-sheeprl: | $(UV)
	PYENV_VERSION=3.12 $(UV) venv --quiet --clear --python 3.12 .venv-sheeprl
	$(UV) pip install --quiet --python .venv-sheeprl -e '.[mppi,sheeprl]' hypothesis pytest
	PATH="$(CURDIR)/.venv-sheeprl/bin:$$PATH" scripts/train_sheeprl.sh build/sheeprl
	CHECKPOINT="$$(find build/sheeprl -name '*.ckpt' | sort | tail -n 1)" \
		.venv-sheeprl/bin/pytest -m heavy -k sheeprl tests/test_examples.py tests/test_libraries.py

zoo: .venv/dev
	$(BIN)/worldprobe zoo --episodes 50 --seed 8
	$(BIN)/worldprobe zoo --episodes 50 --held-out --seed 8
	$(BIN)/worldprobe zoo --episodes 50 --held-out --catalogue 2

bench: .venv/dev
	$(INSTALL) -e '.[bench]'
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.sweep

# The page tests need Chromium: the system's, or else one that Playwright downloads.
browser: .venv/dev
	@command -v chromium >/dev/null \
		|| (apt-get update -qq && apt-get install -y -qq chromium) >/dev/null 2>&1 \
		|| $(BIN)/playwright install chromium

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(CURDIR)/build/uv/bin/uv:
	python3 -m venv build/uv
	build/uv/bin/pip install --quiet uv

.venv/created: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	touch $@

.venv/base: pyproject.toml .venv/created
	$(INSTALL) --upgrade -e .
	touch $@

.venv/dev: pyproject.toml .venv/created
	$(INSTALL) --upgrade -e '.[dev]'
	touch $@ .venv/base
