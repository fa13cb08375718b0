# `make test` needs only Python. The other targets install what they need, with sudo unless run as root.

PYTHON3 ?= python3
VENV ?= .venv
PYTHON := $(VENV)/bin/python
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
# The labs read LAB_*, TORTURE_* and pip's settings from the environment.
AS_ROOT := $(if $(SUDO),sudo --preserve-env --set-home) $(PYTHON)
PYTEST := $(AS_ROOT) -m pytest
THE_REST := -m 'host and not long and not csi' --durations=5
QUICK_CSI := -m 'csi and not long' --durations=5
LABS := e2e/admin e2e/ceph e2e/cluster e2e/csi e2e/encryption e2e/failover e2e/other_drivers e2e/postgres \
	e2e/san e2e/upgrade torture
EVERYTHING := '.[dev,aws,azure,openstack]'
MAKEFLAGS += --no-print-directory

.PHONY: demo demo-failover test test-all test-privileged lint test-unit test-host test-lowest bench bundle
.PHONY: test-admin test-postgres test-cluster test-csi test-san test-failover test-upgrade test-backends torture
.PHONY: demo-ceph test-ceph test-encryption test-other-drivers endurance report-endurance starvation release
.PHONY: lane-waiting lane-computing loop-devices demo-packages

demo: loop-devices demo-packages $(VENV)/driver.done
	$(SUDO) $(PYTHON) -B -m flexdriver selftest

demo-failover: build/lab.done
	$(AS_ROOT) -m tests.e2e.failover.demo

demo-ceph: build/lab.done
	$(AS_ROOT) -m tests.e2e.ceph.demo

define LEFT_OUT

Left out, as they need root and Debian 12:
  make test-host   real loop devices and mounts, the launcher, the bundle
  make test-all    those, and the quick tests of the Kubernetes, iSCSI and Ceph labs
  make test-cluster, test-csi, test-failover, test-admin, test-postgres, test-san, test-backends,
       test-ceph, test-encryption, test-other-drivers, test-upgrade, torture
                   one whole suite each, with its long tests
endef

test: export LEFT_OUT := $(LEFT_OUT)
test: $(VENV)/dev.done
	@$(MAKE) --jobs=2 --keep-going lint test-unit
	@printf '%s\n' "$$LEFT_OUT"

test-all: loop-devices build/lab.done
	@$(MAKE) --jobs=2 --keep-going lint test-unit
	@$(MAKE) test-privileged

# The tests run in two parallel lanes: one mostly waits for Kubernetes, and the other mostly computes.
# Each lab's folder gets a pytest run of its own, so that the lab is stopped when its tests end.
test-privileged: loop-devices build/lab.done
	@$(MAKE) --jobs=2 --output-sync=line --keep-going lane-waiting lane-computing

lane-waiting:
	$(PYTEST) $(THE_REST) tests/e2e/cluster
	$(PYTEST) $(THE_REST) tests/e2e/failover
	$(PYTEST) $(THE_REST) tests/torture tests/e2e/upgrade
	$(PYTEST) $(QUICK_CSI) tests/e2e/failover tests/torture
	$(PYTEST) $(THE_REST) tests/e2e/other_drivers
	$(PYTEST) $(THE_REST) tests/e2e/encryption

lane-computing: test-host
	$(PYTEST) $(THE_REST) tests/e2e/san
	$(PYTEST) $(QUICK_CSI) tests/e2e/csi
	$(PYTEST) $(THE_REST) tests/e2e/admin
	$(PYTEST) $(THE_REST) tests/e2e/ceph

lint: $(VENV)/dev.done
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# There are two workers for each core, because the backends' tests often wait for a stand-in server.
# Bytecode is always kept, or each worker and each call-out that a test starts would compile the source again.
test-unit: export PYTHONDONTWRITEBYTECODE :=
test-unit: $(VENV)/dev.done
	$(PYTHON) -m pytest -m 'not host and not long' -n $$((2 * $$(nproc))) --maxprocesses=8 --dist=worksteal

test-host: loop-devices build/lab.done
	$(PYTEST) $(THE_REST) $(addprefix --ignore=tests/,$(LABS))

test-admin test-ceph test-cluster test-csi test-failover test-postgres test-san test-upgrade: test-%: build/lab.done
	$(PYTEST) tests/e2e/$*

test-encryption: loop-devices build/lab.done
	$(PYTEST) tests/host/node/test_luks_header.py tests/host/node/test_encryption.py tests/e2e/encryption

test-other-drivers: build/lab.done
	$(PYTEST) tests/e2e/other_drivers

test-backends: build/lab.done
	$(PYTEST) tests/unit/backends tests/e2e/clouds

torture: build/lab.done
	$(PYTEST) --capture=no tests/torture

# A part leaves its log in build/endurance/COMMIT once it has passed, so a second call at the same commit goes
# on where the first stopped. `make endurance-PART` runs one part. Its number is its seed.
COMMIT = $(shell git describe --always --dirty --exclude='*')
LAB_PARTS := ceph-1 ceph-2 cluster-csi-2 cluster-flexvolume-1 san-flexvolume-1 san-csi-2
MODEL_PARTS := model-1 model-2
LABS_AT_ONCE ?= 2

# The labs are listed longest first. The model only computes, so it gets the CPU that they leave.
endurance: loop-devices build/lab.done
	@$(MAKE) --jobs=2 --keep-going $(addprefix endurance-,$(MODEL_PARTS)) & \
		$(MAKE) --jobs=$(LABS_AT_ONCE) --keep-going $(addprefix endurance-,$(LAB_PARTS)); wait
	@$(MAKE) report-endurance

report-endurance:
	@$(PYTHON) -m tests.torture.endurance build/endurance $(COMMIT) $(LAB_PARTS) $(MODEL_PARTS)

starvation: endurance-starved-default endurance-starved-tuned

# Usage: $(call part,VARIABLES,TEST)
define part
@folder=build/endurance/$(COMMIT); log=$$folder/$(@:endurance-%=%).log; test ! -e $$log || exit 0; \
	mkdir -p $$folder; echo "$@ at $(COMMIT), in $$log.part" | tee $$log.part; \
	$(1) $(PYTEST) --capture=no -m long tests/torture/$(2) >>$$log.part 2>&1 && mv $$log.part $$log
endef

endurance-ceph-%: build/lab.done
	$(call part,TORTURE_FAULTS=50 TORTURE_SEED=$*,test_ceph_faults.py)

endurance-cluster-csi-%: build/lab.done
	$(call part,TORTURE_FAULTS=100 TORTURE_SEED=$*,test_cluster_faults.py -k csi)

endurance-cluster-flexvolume-%: build/lab.done
	$(call part,TORTURE_FAULTS=100 TORTURE_SEED=$*,test_cluster_faults.py -k flexvolume)

endurance-san-csi-%: build/lab.done
	$(call part,TORTURE_FAULTS=25 TORTURE_SEED=$*,test_san_faults.py -k csi)

endurance-san-flexvolume-%: build/lab.done
	$(call part,TORTURE_FAULTS=25 TORTURE_SEED=$*,test_san_faults.py -k flexvolume)

endurance-model-%: build/lab.done
	$(call part,TORTURE_SEED=$* nice -n 19,test_model.py)

endurance-starved-%: build/lab.done
	$(call part,TORTURE_SECONDS=3600,test_starvation.py -k $*)

# Runs `make test` with the lowest version that setup.cfg allows of each of the driver's libraries. uv
# installs them, because pip would download one release after another to find a boto3 that fits.
LOWEST := build/lowest
test-lowest:
	rm -rf $(LOWEST)
	$(call venv,$(LOWEST))
	$(LOWEST)/bin/python -m tests.dependencies >$(LOWEST)/constraints.txt
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(LOWEST)/bin/python -m uv pip install --quiet --constraint $(LOWEST)/constraints.txt --editable $(EVERYTHING)
	@touch $(LOWEST)/driver.done $(LOWEST)/dev.done
	@$(MAKE) test VENV=$(LOWEST)

BENCHMARKS ?= callouts ceph claims discovery failover first_mount iscsi parallel rack rate_limits scale
bench: build/lab.done
	$(call packages,golang-go)
	$(PYTHON) -m pip install --quiet --editable '.[bench]'
	$(SUDO) rm -rf build/bench
	set -e; for name in $(BENCHMARKS) report; do $(AS_ROOT) -m benchmarks.$$name; done

bundle: demo-packages $(VENV)/driver.done
	$(call packages,binutils gcc libc6-dev libudev1 python3 $(if $(findstring ceph,$(EXTRAS)),python3-rados python3-rbd))
	$(PYTHON) packaging/build_bundle.py $(if $(EXTRAS),--extras $(EXTRAS))

# Builds the last commit's image, chart and wheel. docs/install-options.md explains the variables.
IMAGE ?= registry.example.com/flexdriver
BUILDER ?= docker build
HELM ?= helm
release:
	$(PYTHON3) packaging/release.py --image='$(IMAGE)' --builder='$(BUILDER)' --helm='$(HELM)' --tag='$(TAG)'

# Installs Debian packages, unless all are there. On other systems, install their equivalents by hand.
# SYSTEMD_OFFLINE keeps a package from starting its services.
APT := $(SUDO) env DEBIAN_FRONTEND=noninteractive SYSTEMD_OFFLINE=1 apt-get -qq -o DPkg::Lock::Timeout=600
packages = @! command -v dpkg >/dev/null || dpkg -s $(1) >/dev/null 2>&1 || \
	{ $(APT) update && $(APT) install -y --no-install-recommends $(1); }

python_has = $(shell $(PYTHON3) -c '$(1)' 2>/dev/null && echo yes)
TOO_OLD := Python 3.11 or later is needed: install it, or name it, as in `make test PYTHON3=python3.12`
NO_VENV := $(PYTHON3) cannot make a virtual environment: run `sudo apt-get install python3-venv`
NO_LOOP := This machine has no loop devices: run `sudo modprobe loop`, or start the container \
	with `--privileged -v /dev:/dev`

define venv
$(if $(call python_has,import sys; assert sys.version_info >= (3, 11)),,$(error $(TOO_OLD)))
$(if $(call python_has,import ensurepip),,$(error $(NO_VENV)))
$(PYTHON3) -m venv $(1)
endef

loop-devices:
	$(if $(wildcard /dev/loop-control),,$(error $(NO_LOOP)))

demo-packages:
	$(call packages,e2fsprogs xfsprogs $(if $(call python_has,import ensurepip),,python3-venv))

$(VENV)/driver.done: setup.cfg
	$(call venv,$(VENV))
	$(PYTHON) -m pip install --quiet --editable .
	@touch $@

$(VENV)/dev.done: $(VENV)/driver.done
	$(PYTHON) -m pip install --quiet --editable $(EVERYTHING)
	@touch $@

# The labs download packages of their own, so apt's lists must be there.
build/packages.done: tests/lab/packages.txt
	$(APT) update
	$(call packages,$(shell cat tests/lab/packages.txt))
	@mkdir -p build && touch $@

# PyPI does not have Ceph's bindings. Linking Debian's two files keeps its other packages out of the venv.
build/lab.done: build/packages.done $(VENV)/dev.done
	$(PYTHON) -m pip install --quiet --editable '.[lab]'
	ln -sf $(foreach name,rados rbd,/usr/lib/python3/dist-packages/$(name).*.so) $(VENV)/lib/python3*/site-packages
	@touch $@
