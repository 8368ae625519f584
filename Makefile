PRESET ?= default
JOBS ?= $(shell nproc)
BUILD = cmake --build build --parallel $(JOBS)
# Tests share the cores, so a thread that spins while it waits would delay the thread that it waits for.
TEST_ENVIRONMENT = OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1

.PHONY: verify test test-programs sanitize hip configure-hip program configure zoo mutants

# Runs the smoke matrix on the GPU if there is one, else in the emulator.
verify: program
	build/bin/lanecheck verify

test: test-programs
	$(TEST_ENVIRONMENT) ctest --test-dir build --parallel $(JOBS) --output-on-failure

test-programs: build/venv/installed
	scripts/install-packages scripts/packages-build.txt
	cmake --preset $(PRESET) -DLANECHECK_PYTHON=ON -DPython_EXECUTABLE=$(CURDIR)/build/venv/bin/python
	$(BUILD)

# The tests under ASan and UBSan. TESTS=REGEX narrows them. A report is a file, and any file fails the run, since a
# test that expects a child process to fail cannot tell why it did.
sanitize: build/venv/installed
	scripts/install-packages scripts/packages-build.txt
	cmake --preset sanitize -DLANECHECK_PYTHON=ON -DPython_EXECUTABLE=$(CURDIR)/build/venv/bin/python
	cmake --build build-sanitize --parallel $(JOBS)
	rm -rf build-sanitize/reports && mkdir build-sanitize/reports
	$(TEST_ENVIRONMENT) ctest --preset sanitize --parallel $(JOBS) -R '$(or $(value TESTS),.)'; status=$$?; \
	  ! grep -r '' build-sanitize/reports && exit $$status

# Adds the HIP backend to this build. HIP_ARCHS="gfx942;gfx1151" narrows its six targets.
hip: configure-hip
	$(BUILD) --target lanecheck_hip lanecheck lanecheck-worker

configure-hip:
	scripts/install-packages scripts/packages-build.txt
	rocm=$$(scripts/find-rocm build) && cmake --preset $(PRESET) -DLANECHECK_ROCM="$$rocm" \
	  $(if $(HIP_ARCHS),-DCMAKE_HIP_ARCHITECTURES="$(HIP_ARCHS)")

program: configure
	$(BUILD) --target program

configure:
	scripts/install-packages scripts/packages-build.txt
	cmake --preset $(PRESET)

# Kernels with injected faults; see docs/diagnosis.md.
zoo: program
	$(BUILD) --target lanecheck_zoo upstream_tests
	python3 -B tests/zoo/zoo.py --jobs $(JOBS)

mutants: program
	$(BUILD) --target lanecheck_mutants
	python3 -B tests/zoo/mutants.py --jobs $(JOBS)

# The environment that builds and tests the Python module.
build/venv/installed: scripts/packages-python.txt scripts/packages-test.txt scripts/requirements-test.txt
	scripts/install-packages scripts/packages-python.txt scripts/packages-test.txt
	/usr/bin/python3 -m venv build/venv
	build/venv/bin/pip install -q -r scripts/requirements-test.txt
	touch $@
