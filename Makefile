# Each target installs what it needs. All but lint and bundle need root; the labs need Debian 12.

PYTHON := .venv/bin/python
PYTEST := $(PYTHON) -m pytest
LABS := cluster san failover clouds torture
QUICK := -m 'not long' --durations=5

.PHONY: demo demo-failover test lint test-unit test-cluster test-san test-failover test-backends torture bench bundle
.PHONY: lane-waiting lane-computing

demo: build/driver.done
	.venv/bin/flexdriver selftest

demo-failover: build/lab.done
	$(PYTHON) -m tests.failover.demo

# Two lanes: one mostly waits for Kubernetes, and the other mostly computes. Each folder gets a run of
# its own, so that its lab ends with it.
test: lint build/lab.done
	$(MAKE) --jobs=2 --output-sync=line --keep-going lane-waiting lane-computing

lane-waiting:
	$(PYTEST) $(QUICK) tests/cluster
	$(PYTEST) $(QUICK) tests/failover
	$(PYTEST) $(QUICK) tests/torture

lane-computing: test-unit
	$(PYTEST) $(QUICK) tests/san
	$(PYTEST) $(QUICK) tests/clouds

lint: build/dev.done
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

test-unit: build/lab.done
	$(PYTEST) $(QUICK) $(addprefix --ignore=tests/,$(LABS))

test-cluster test-san test-failover: test-%: build/lab.done
	$(PYTEST) tests/$*

test-backends: build/lab.done
	$(PYTEST) tests/clouds

torture: build/lab.done
	$(PYTEST) --capture=no tests/torture

BENCHMARKS ?= callouts discovery failover parallel rate_limits scale
bench: build/lab.done
	$(call packages,golang-go)
	$(PYTHON) -m pip install --quiet --editable '.[bench]'
	rm -rf build/bench
	set -e; for name in $(BENCHMARKS) report; do $(PYTHON) -m benchmarks.$$name; done

bundle: build/driver.done
	$(call packages,binutils gcc libc6-dev libudev1 python3)
	$(PYTHON) packaging/build_bundle.py $(if $(EXTRAS),--extras $(EXTRAS))

# Installs Debian packages unless all are there. Elsewhere, install their equivalents first.
APT := DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600
packages = @! command -v dpkg >/dev/null || dpkg -s $(1) >/dev/null 2>&1 || \
	{ $(APT) update && $(APT) install -y --no-install-recommends $(1); }

build/driver.done: setup.cfg
	$(call packages,e2fsprogs python3-venv xfsprogs)
	python3 -m venv .venv
	$(PYTHON) -m pip install --quiet --editable .
	@mkdir -p build && touch $@

build/dev.done: build/driver.done
	$(PYTHON) -m pip install --quiet --editable '.[dev,aws,azure,openstack]'
	@touch $@

# The labs download packages of their own, so apt's lists must be there.
build/lab.done: build/dev.done tests/lab/packages.txt
	$(APT) update
	$(call packages,$(shell cat tests/lab/packages.txt))
	@touch $@
