# make demo    generate text with a small model
# make test    build everything and run the tests
# make lint    check formats, types and lints
# make format  rewrite the sources in the house format
# make wheel   build both distributions into dist/
# make release the same for every supported GPU, from the sdists
#
# make sanitize      run the property tests on the CPU under ASan and UBSan
# make sanitize-gpu  run the GPU's tests under compute-sanitizer
# make fuzz-tuning   run the reader of tuning files under a fuzzer
# make check-copies  look for instructions that ptxas has miscompiled
#
# Each sets up what it needs, in .venv and build/. docs/development.md lists the settings.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
DIST ?= dist
TOOLS ?= memcheck racecheck synccheck initcheck
CASES ?= 2000

ifeq ($(VENV),none)
  # Use $(PYTHON) as it is, and install nothing.
  python := $(shell $(PYTHON) -c 'import sys; print(sys.executable)')
  export PYTHONPATH := $(CURDIR)/python:$(CURDIR)/compat$(if $(PYTHONPATH),:$(PYTHONPATH))
else
  python := $(abspath $(VENV))/bin/python
  with = $(VENV)/.with-$(1)
  # A library built against the oldest apache-tvm-ffi loads in the newest, which the tests use.
  oldest_ffi := $(abspath $(VENV))/oldest-ffi/tvm_ffi
endif
# Exported so that cmake finds ninja. make itself may not search it, so tools start through env.
export PATH := $(dir $(python)):$(PATH)

pip := $(python) -m pip
configure = env cmake -S . -B $(BUILD) -G Ninja -DPython_EXECUTABLE=$(python) \
  -DOCTAVO_TVM_FFI_DIR=$(oldest_ffi) -DOCTAVO_CUDA_ARCHS='$(OCTAVO_CUDA_ARCHS)' $(CMAKE_ARGS)
# Runs a command with NVIDIA's tools from PyPI, if they are installed, ahead of the toolkit's.
nvidia = $(shell $(python) -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/nvidia/cu13
with_nvidia_tools = PATH="$(nvidia)/compute-sanitizer:$(nvidia)/bin:$$PATH"
cpp_files = $(shell find include src tests examples -name '*.h' -o -name '*.cc' -o -name '*.cuh' -o -name '*.cu')

.PHONY: demo test build lint format wheel release clean
.PHONY: sanitize sanitize-gpu fuzz-tuning check-copies
.NOTPARALLEL:

demo: build
	$(python) examples/generate.py $(ARGS)

build: $(call with,examples)
	$(configure)
	env cmake --build $(BUILD) --target octavo_ffi

test: $(call with,test)
	$(configure) -DOCTAVO_TESTS=ON
	env cmake --build $(BUILD)
	env ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
	OMP_WAIT_POLICY=passive $(python) -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

simd_targets = baseline $(shell grep -qw avx2 /proc/cpuinfo && echo avx2) \
  $(shell grep -qw avx512bw /proc/cpuinfo && echo avx512)
# ASan must be loaded before Python is, and the C++ library with it, or it cannot follow a throw.
under_asan = ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)"

sanitize: override BUILD := $(BUILD)/sanitize
sanitize: $(call with,test)
	$(configure) -DOCTAVO_CUDA_ARCHS=none -DOCTAVO_SANITIZE=ON
	env cmake --build $(BUILD) --target octavo_ffi
	for target in $(simd_targets); do echo "On $$target:"; \
	  OCTAVO_SIMD=$$target OMP_NUM_THREADS=1 $(under_asan) $(python) tests/fuzz --bare \
	    --library $(BUILD)/liboctavo_ffi.so --cases 2000 --jobs $$(nproc) $(ARGS) || exit; done

# initcheck does not see the TMA stores of cuBLAS, whose results Octavo reads in these tests.
after_cublas = tests/examples tests/mla/test_deepseek.py

# Without torch's cache of memory, each buffer of a property test has bounds of its own.
sanitize-gpu: build $(call with,test) $(call with,sanitizer)
	export $(with_nvidia_tools); for tool in $(TOOLS); do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 .ci/compute-sanitizer $$tool \
	    $(python) tests/fuzz --device cuda --bare --cases $(CASES) --jobs 4 --hang 600 && \
	  .ci/compute-sanitizer $$tool $(python) -m pytest -n 4 \
	    -m "gpu and not timed $$([ $$tool != racecheck ] || echo and not repetitive)" \
	    $$([ $$tool != initcheck ] || echo $(after_cublas:%=--deselect %)) \
	    $(or $(ARGS),--ignore tests/fuzz) || exit; done

check-copies: build $(call with,disassembler)
	$(with_nvidia_tools) .ci/check-copies python/octavo/liboctavo_ffi.so

fuzz-tuning: build $(call with,fuzz)
	$(python) tests/tuning/fuzz_file.py -artifact_prefix=$(BUILD)/ $(or $(ARGS),-runs=10000 -seed=1)

lint: $(call with,test) $(call with,lint)
	env ruff check
	env ruff format --check
	@env clang-format --dry-run --Werror $(cpp_files)
	env mypy
	$(configure) -DOCTAVO_TESTS=ON
	$(python) .ci/tidy.py $(BUILD) $(ARGS)

format: $(call with,lint)
	env ruff check --fix-only
	env ruff format
	@env clang-format -i $(cpp_files)

wheel: $(call with,examples)
	$(pip) wheel --no-deps --wheel-dir $(DIST) . ./compat

# auditwheel gives the wheel its manylinux tag. torch and apache-tvm-ffi bring the excluded libraries.
release: $(call with,release) $(call with,disassembler)
	OCTAVO_CUDA_ARCHS=all $(python) -m build --outdir $(DIST) .
	$(python) -m build --outdir $(DIST) compat
	env auditwheel repair --exclude libgomp.so.1 --exclude libtvm_ffi.so --wheel-dir $(DIST) \
	  $(DIST)/octavo-*-linux_*.whl
	rm $(DIST)/octavo-*-linux_*.whl
	$(python) -m zipfile --extract $(DIST)/octavo-*.whl $(BUILD)/release
	$(with_nvidia_tools) .ci/check-copies $(BUILD)/release/octavo/liboctavo_ffi.so
	@! find $(DIST) -name '*.whl' -size +50000000c | sed 's/$$/ is over 50 MB/' | grep .

clean:
	rm -rf $(BUILD) $(DIST) compat/build python/octavo/liboctavo_ffi.so

$(VENV)/.created: pyproject.toml compat/pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Octavo needs Python 3.10 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	$(pip) install --quiet 'pip>=23.1' 'cmake>=3.25' ninja
	$(pip) install --quiet --upgrade --no-deps --target $(dir $(oldest_ffi)) \
	  $(shell grep -o 'apache-tvm-ffi==[0-9.]*' pyproject.toml)
	touch $@

# Both packages point at the source tree, where the build above puts the compiled library.
$(VENV)/.with-%: $(VENV)/.created
	$(pip) install --no-compile --config-settings wheel.cmake=false --editable '.[$*]'
	$(pip) install --quiet --no-deps --editable compat
	touch $@
