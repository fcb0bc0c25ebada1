PYTHON ?= python3
TORCH ?= torch==2.13.0
TRITON ?= triton==3.7.1
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo lab test lint bench

demo: .venv/has-demo
	mkdir -p build
	"$(BIN)/papermill" --log-output --no-progress-bar --cwd notebooks notebooks/quickstart.ipynb build/quickstart.ipynb
	@echo "The executed notebook, with its plot, is build/quickstart.ipynb"

lab: .venv/has-demo
	"$(BIN)/jupyter" lab notebooks/quickstart.ipynb

test: .venv/has-dev .venv/triton build/pythons/made build/kubernetes/made
	"$(BIN)/pytest" -n 3

bench: .venv/has-bench
	"$(BIN)/python" -m benchmarks

lint: .venv/has-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

.venv/has-%: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet $(TORCH)
	"$(BIN)/python" -m pip install --quiet --editable ".[server,$*]"
	touch $@

# It has wheels only for Linux. Without its dependencies, it cannot bring another torch.
.venv/triton: | .venv/has-dev
	test "$$(uname)" != Linux || "$(BIN)/python" -m pip install --quiet --no-deps $(TRITON)
	touch $@

build/kubernetes/made: tests/support/kubernetes.sh
	bash $< $(@D)
	touch $@

build/pythons/made: pyproject.toml tests/support/other_pythons.sh
	bash tests/support/other_pythons.sh $(@D)
	touch $@
