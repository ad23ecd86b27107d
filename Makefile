# Each target does its own set-up, and needs only Python 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin

# Most tests wait more than they compute, so four run at once. The tests of a file share its servers.
WORKERS ?= 4
PYTEST = $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile

# The versions that are tested. torchft does not start with a newer opentelemetry.
TORCH := torch==2.13.0
TORCHFT := torchft==0.2.0 opentelemetry-sdk==1.39.1
LIGHTNING := lightning==2.6.6

.PHONY: demo demo-torch test-torch test-slurm bench-recovery quick test check chaos fuzz fuzz-torch bench pictures constraints clean

demo: .venv/installed
	$(BIN)/keelrack demo

demo-torch: .venv/installed-torch
	$(BIN)/keelrack demo --torch

test-torch: .venv/installed-torchft
	$(BIN)/pytest tests/training $(ARGS)

quick: WORKERS = auto
quick: .venv/installed-dev
	$(PYTEST) --quick $(ARGS)

test: .venv/installed-dev
	$(PYTEST) $(ARGS)

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/installed-dev
	$(BIN)/python -m tests.chaos $(ARGS)

# Compares scripts with a real Slurm. It needs root, and Debian's slurmctld, slurmd and slurm-client.
test-slurm: .venv/installed-dev
	unshare --net --pid --fork --kill-child --mount-proc $(BIN)/python -m tests.slurm $(ARGS)

fuzz: .venv/installed-dev
	KEELRACK_FUZZ_EXAMPLES=3000 $(BIN)/pytest tests/workers/intake/test_fuzz.py $(ARGS)
	KEELRACK_EXAMPLES=300 $(BIN)/pytest tests/workers/gateway/test_description.py --timeout 0 $(ARGS)

fuzz-torch: .venv/installed-dev .venv/installed-torch
	KEELRACK_TORCH_SEEDS=$(or $(SEEDS),500) $(BIN)/pytest tests/training/test_random_losses.py $(ARGS)

bench: .venv/installed
	$(BIN)/keelrack bench $(ARGS)

bench-recovery: .venv/installed-torch
	$(BIN)/keelrack bench recovery $(ARGS)

# Redraws the pictures of the README and the manual. The dashboard's needs Chromium.
pictures: .venv/installed
	$(BIN)/python docs/pictures/swap.py > docs/pictures/swap.svg
	$(BIN)/keelrack capacity --chart docs/pictures/capacity.svg
	PATH=$(BIN):$$PATH docs/pictures/dashboard.sh docs/pictures/dashboard.png

# Pins the newest versions that pyproject.toml allows.
constraints:
	$(PYTHON) -m venv --clear build/pins
	build/pins/bin/pip install --quiet '.[dev]'
	build/pins/bin/pip freeze --exclude keelrack > constraints.txt

clean:
	rm -rf .venv build dist keelrack-demo src/*.egg-info

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "Keelrack needs Python 3.11 or newer. Name one: make PYTHON=python3.11" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/installed

.venv/installed-torch: Makefile .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt $(TORCH) numpy
	touch $@

.venv/installed-torchft: Makefile .venv/installed-dev
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt $(TORCH) $(TORCHFT) $(LIGHTNING)
	touch $@
