# Each target runs a script in tools/, whose opening comment says more.
# The tests install what they lack. With CI=true, a skipped test fails.

SUITES := race allocs verbs-short verbs large deploy gpu peers example python torch arm64 release nocgo vet-arm64 real-gpu long

.PHONY: build wheel dist demo test test-all lint $(SUITES:%=test-%) test-faults test-soak fuzz compare compare-python compare-torch compare-versions compare-store compare-tables hardware clean

# tools/test decides what runs beside what, because tests that wait on a peer should not compete for the cores.
.NOTPARALLEL:

build:
	@tools/build

# ARCH=aarch64 builds that wheel on x86_64.
wheel:
	@tools/setup wheel $(if $(ARCH),cross)
	@tools/wheel dist $(ARCH)

dist:
	@tools/setup wheel
	@tools/dist

demo: build
	@tools/demo

test:
	@tools/setup host browser guest
	tools/test race verbs-short allocs --meanwhile programs

test-all: test
	@tools/setup
	tools/test verbs large deploy peers example gpu python torch arm64 release --meanwhile wheels lint nocgo vet-arm64

lint:
	@tools/setup lint
	tools/lint

# The parts of tools/setup that each suite needs.
test-race: NEEDS = host browser
test-allocs test-large test-example test-nocgo: NEEDS = host python
test-verbs-short test-verbs test-long: NEEDS = guest
test-gpu test-release: NEEDS = python wheel
test-python test-arm64 test-vet-arm64: NEEDS = python wheel cross
test-torch: NEEDS = python torch wheel
test-peers: NEEDS = peers
test-deploy: NEEDS = deploy
test-real-gpu: NEEDS = $(if $(PYTHON),,python wheel)

$(SUITES:%=test-%):
	@$(if $(NEEDS),tools/setup $(NEEDS))
	tools/test $(@:test-%=%)

test-faults:
	FAULTS=$(or $(FAULTS),1000) KILLS=$(or $(KILLS),500) go test -v -count=1 -timeout 0 -run TestFaults ./apps/kvserver

test-soak:
	SOAK=$(or $(SOAK),600) go test -v -count=1 -timeout 0 -tags long -run TestLargeSoak ./apps/kvserver

fuzz:
	tools/fuzz

compare: build
	@tools/setup peers compare guest
	@tools/compare/run

hardware: build
	@tools/hardware

compare-python compare-torch:
	@tools/setup python wheel
	@tools/test $@

compare-versions:
	@tools/setup python torch wheel
	@tools/test $@

compare-store: build
	@tools/setup valkey
	@tools/compare/run store

compare-tables:
	@tools/setup redis python wheel
	PATH="$(CURDIR)/.cache/debian/usr/bin:$$PATH" go test -run '^$$' -bench 'Redis|Stream|Growth' -benchtime 1x -timeout 0 ./apps/kvserver
	@tools/test $@

clean:
	rm -rf bin dist .cache
