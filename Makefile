# Each target installs what it needs. All but lint and bundle need root; the labs need Debian 12.

PYTHON := .venv/bin/python
PYTEST := $(PYTHON) -m pytest
LABS := cluster san failover clouds torture
QUICK := -m 'not long'

.PHONY: demo demo-failover test lint test-unit test-cluster test-san test-failover test-backends torture bench bundle
.NOTPARALLEL:

demo: build/driver.done
	.venv/bin/flexdriver selftest

demo-failover: build/lab.done
	$(PYTHON) -m tests.failover.demo

# One run for each lab, so that none idles on while the next one works.
test: lint test-unit
	set -e; for lab in $(LABS); do $(PYTEST) $(QUICK) --durations=5 tests/$$lab; done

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
	$(PYTEST) tests/torture

BENCHMARKS ?= callouts discovery failover parallel scale
bench: build/lab.done
	$(call packages,golang-go)
	set -e; for name in $(BENCHMARKS); do $(PYTHON) -m benchmarks.$$name; done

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
