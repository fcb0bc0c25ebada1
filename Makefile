PYTHON ?= python3
TORCH ?= torch==2.13.0
CUDA_TORCH ?= torch==2.14.1
TRITON ?= triton==3.7.1
STOCK ?= kcoral==0.1.1
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

FOR_SYSTEM_TIER := .venv/has-dev .venv/has-libraries .venv/triton build/cuda/made build/pythons/made \
	build/kubernetes/made build/wheelhouse/made build/slurm/made build/windows/made build/stock/made

.PHONY: demo lab test test-unit test-system test-long coverage lint bench

demo: .venv/has-demo
	mkdir -p build
	"$(BIN)/papermill" --log-output --no-progress-bar --cwd notebooks notebooks/quickstart.ipynb build/quickstart.ipynb
	@echo "The executed notebook, with its plot, is build/quickstart.ipynb"

lab: .venv/has-demo
	"$(BIN)/jupyter" lab notebooks/quickstart.ipynb

test: .venv/has-dev build/stock/made
	"$(BIN)/pytest" -n 3 --tier python

test-unit: .venv/has-dev
	"$(BIN)/pytest" --tier python tests/unit

test-system: $(FOR_SYSTEM_TIER)
	"$(BIN)/pytest" -n 3 --tier system

test-long: .venv/has-dev
	"$(BIN)/pytest" -n 3 --tier long

# A failed test fails this target, but only after the report.
coverage: SITE = $(shell "$(BIN)/python" -c "import site; print(site.getsitepackages()[0])")
coverage: $(FOR_SYSTEM_TIER)
	cp tests/support/flush_coverage.py "$(SITE)"
	echo "import flush_coverage" > "$(SITE)/flush_coverage.pth"
	"$(BIN)/coverage" erase
	failed=0; \
	for tier in python system; do \
		"$(BIN)/coverage" run -m pytest -n 3 --tier $$tier || failed=1; \
	done; \
	"$(BIN)/coverage" combine --quiet && "$(BIN)/coverage" report && exit $$failed

bench: .venv/has-bench
	"$(BIN)/python" -m benchmarks

lint: .venv/has-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

# `make wheels` where there is a network, and then `make gpu` on a GPU machine that has none.
.PHONY: wheels gpu
FOR_PYTHON ?= 3.12
FOR_PROCESSOR ?= x86_64

wheels:
	bash tests/offline/wheels.sh $(PYTHON) build/wheels $(FOR_PYTHON) $(FOR_PROCESSOR) $(foreach each,$(WITH),'$(each)')

gpu:
	bash tests/offline/run.sh $(PYTHON) build/wheels build/gpu

.venv/has-%: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet $(TORCH)
	"$(BIN)/python" -m pip install --quiet --editable ".[server,$*]"
	touch $@

# It has wheels only for Linux. Without its dependencies, it cannot bring another torch.
.venv/triton: | .venv/has-dev
	test "$$(uname)" != Linux || "$(BIN)/python" -m pip install --quiet --no-deps $(TRITON)
	touch $@

# Stock KCoral's client, which is kept out of .venv, where workers would find it.
build/stock/made: | .venv/has-dev
	rm -rf $(@D) && mkdir -p $(@D)
	test "$$(uname)" != Linux || "$(BIN)/python" -m pip install --quiet --no-deps --target $(@D) $(STOCK)
	touch $@

# torch's CUDA build takes 5.5 GB, so it has an environment of its own.
build/cuda/installed: pyproject.toml
	test -d $(@D) || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(CUDA_TORCH)
	$(@D)/bin/pip install --quiet --editable ".[cuda]" matplotlib scikit-learn
	touch $@

build/cuda/made: build/cuda/installed $(wildcard tests/cudasim/*.*)
	bash tests/cudasim/build.sh $(@D)
	touch $@

build/kubernetes/made: tests/support/kubernetes.sh
	bash $< $(@D)
	touch $@

build/pythons/made: pyproject.toml tests/support/other_pythons.sh
	bash tests/support/other_pythons.sh $(@D)
	touch $@

build/windows/made: pyproject.toml tests/support/windows.sh | .venv/has-dev
	bash tests/support/windows.sh $(@D) "$(BIN)/python"
	touch $@

# What a bare host installs from in the tests, at the versions that .venv has.
build/wheelhouse/made: .venv/has-dev .venv/has-libraries
	rm -rf build/wheelhouse && mkdir -p build/wheelhouse
	"$(BIN)/pip" list --format=freeze --exclude-editable --exclude pip >build/wheelhouse.txt
	"$(BIN)/pip" download --quiet -d build/wheelhouse -c build/wheelhouse.txt \
		. uv pip pandas pyarrow scikit-learn beautifulsoup4 tqdm
	touch $@

# Debian's Slurm, unpacked and not installed.
build/slurm/made:
	rm -rf build/slurm && mkdir -p build/slurm
	cd build/slurm && apt-get download -qq slurmctld slurmd slurm-client slurm-wlm-basic-plugins \
		munge libmunge2 libhwloc15 liblua5.1-0
	cd build/slurm && for each in *.deb; do dpkg -x $$each . && rm $$each; done
	for name in slurmctld slurmd slurmstepd; do ln -sf $$name-wlm build/slurm/usr/sbin/$$name; done
	touch $@
