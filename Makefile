PYTHON ?= python3
PEER := tests/peers/fhir-server
# Packages are installed uncompiled, which is quick only if what gets imported is then cached.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint installs starters fuzz bench

# The demo has an environment of its own, to show that serving needs no torch.
demo: .venv-demo/installed
	.venv-demo/bin/wardwire demo $(ARGS)

test: .venv/installed .venv-sekmet/installed $(if $(shell command -v npm),$(PEER)/node_modules/installed)
	.venv/bin/pytest -n 2 $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

installs:
	PYTHON=$(PYTHON) bash scripts/check_installs.sh

starters: .venv/installed
	.venv/bin/python -m scripts.make_starters

fuzz: .venv/installed
	.venv/bin/python -m tests.fuzzing hl7 600
	.venv/bin/python -m tests.fuzzing fhir 600

bench: .venv/installed .venv-peers/installed $(PEER)/node_modules/installed
	.venv/bin/python -m benchmarks.speed

.venv-sekmet/installed: tests/peers/sekmet/requirements.txt
	$(PYTHON) -m venv .venv-sekmet
	.venv-sekmet/bin/pip install --quiet --no-compile --requirement $<
	touch $@

# What benchmarks compare us with. They are not our dependencies.
.venv-peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --no-compile --requirement $<
	touch $@

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --no-compile --editable .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

$(PEER)/node_modules/installed: $(PEER)/package-lock.json
	cd $(PEER) && npm ci --ignore-scripts --no-audit --no-fund --loglevel=error
	touch $@
