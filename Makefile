# Each target runs a script in tools/, whose opening comment says more.
# The tests install what they lack. With CI=true, a skipped test fails.

.PHONY: build demo test lint test-race test-allocs test-nocgo test-arm64 test-verbs test-long fuzz compare clean

# Go uses every core by itself, and tests that wait on a peer should not compete for them.
.NOTPARALLEL:

build:
	@tools/build

demo: build
	@tools/demo

test: lint test-race test-allocs test-nocgo test-arm64 test-verbs

lint:
	@tools/setup lint
	tools/lint

test-race test-allocs test-nocgo:
	@tools/setup host
	tools/test $(@:test-%=%)

test-arm64:
	@tools/setup arm64
	tools/test arm64

test-verbs:
	@tools/setup guest
	tools/test-verbs

# Not part of "test": it needs 12 GiB of memory, and takes long.
test-long:
	@tools/setup guest
	tools/test-verbs --long

fuzz:
	tools/fuzz

compare: build
	@tools/setup compare guest
	@tools/compare/run

clean:
	rm -rf bin dist .cache
