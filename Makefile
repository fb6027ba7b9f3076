PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := setup.py pyproject.toml $(shell find tf_mkl_passes/kernels -name '*.h' -o -name '*.cc')
PACKAGED := README.md $(shell find tf_mkl_passes configs -name '*.py' -o -name '*.toml' -o -name '*.html')
ON_X86_LINUX := sys_platform == 'linux' and platform_machine == 'x86_64'
KERAS_HUB := build/keras-hub
TOOLS := build/tools/bin
WHEEL_CXX ?= build/toolchain/bin/x86_64-conda-linux-gnu-g++
THREADS ?= 1
VERSIONS ?= tensorflow==2.16 $(foreach v,2.20 2.21 2.22,tensorflow==$(v) tensorflow-cpu==$(v))

.PHONY: setup demo test test-compute lint docs sweep bench bench-compute wheel test-wheel matrix fuzz asan clean

setup: $(VENV)/.installed

# The build runs in this environment, so that TensorFlow is downloaded only once.
$(VENV)/.build-tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "setuptools>=77" tensorflow \
		"onednn-devel-cpu-gomp==2023.2.0; $(ON_X86_LINUX)" "patchelf>=0.18; $(ON_X86_LINUX)"
	touch $@

$(VENV)/.installed: $(VENV)/.build-tools $(SOURCES)
	$(BIN)/pip install -q --no-build-isolation -e ".[dev,serve,hf]"
	touch $@

# Without its extra, the demo says so and takes random weights.
demo: setup
	-$(BIN)/pip install -q huggingface-hub safetensors scikit-image
	$(BIN)/tf-mkl-passes demo

# The kernels without TensorFlow, in a program of their own: plain, and under two sets of sanitizers.
build/compute/asan: SANITIZE := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
build/compute/tsan: SANITIZE := -O1 -g1 -fsanitize=thread
build/compute/%: $(SOURCES) $(wildcard tests/compute/*) | $(VENV)/.build-tools
	CXXFLAGS="$(CXXFLAGS) $(SANITIZE)" $(BIN)/python setup.py -q build_compute_test -o $@

test-compute: build/compute/test
	build/compute/test
	build/compute/test --bench 1 0 > /dev/null

bench-compute: build/compute/test
	build/compute/test --bench $(THREADS)

# keras-hub fails on Keras 3.16, so it lies apart with its own Keras. The `hf` extra brings the rest.
$(KERAS_HUB): | $(VENV)/.build-tools
	$(BIN)/pip install -q --no-deps --target $@ keras==3.15.1 keras-hub==0.32.0

test: setup test-compute $(KERAS_HUB)
	$(BIN)/pytest -n 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python tests/check_layers.py
	$(BIN)/lint-imports

bench: setup $(KERAS_HUB)
	$(BIN)/pip install -q openvino onnxruntime tf2onnx ai-edge-litert transformers==4.49.0 tf-keras nncf scikit-image
	$(BIN)/pip install -q torch==2.13.0 jax scikit-learn ctranslate2 gguf sentencepiece
	$(BIN)/pip uninstall -qy openvino-telemetry
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/whole_runs.py
	$(BIN)/python benchmarks/serving.py
	$(BIN)/python benchmarks/encoder_decoders.py
	PYTHONPATH=$(KERAS_HUB) $(BIN)/python benchmarks/generation.py

sweep: setup
	$(BIN)/pip install -q transformers==4.49.0 tf-keras
	$(BIN)/python benchmarks/sweep.py

docs: setup
	$(BIN)/python docs/make_ops.py > docs/ops.md

# What `wheel`, `test-wheel` and `matrix` run, apart from the environment that the tests use.
$(TOOLS)/uv:
	$(PYTHON) -m venv build/tools
	$(TOOLS)/pip install -q auditwheel patchelf uv

# The compiler that the kernels are tuned with, and the oldest C library that the wheel serves.
$(WHEEL_CXX):
	micromamba create -qy -p build/toolchain -c conda-forge gxx_impl_linux-64=12 sysroot_linux-64=2.28

wheel: dist/.built

dist/.built: $(SOURCES) $(PACKAGED) | $(VENV)/.build-tools $(TOOLS)/uv $(WHEEL_CXX)
	rm -rf build/wheel build/lib.* build/bdist.*
	CXX="$(abspath $(WHEEL_CXX)) -static-libstdc++ -Wl,--strip-debug" TF_MKL_STRICT_BUILD=1 \
		$(BIN)/pip wheel -q --no-deps --no-build-isolation -w build/wheel .
	rm -rf dist
	PATH="$(abspath $(TOOLS)):$$PATH" auditwheel repair --plat manylinux_2_28_x86_64 --only-plat \
		-w dist build/wheel/*.whl
	touch $@

test-wheel: setup wheel
	$(BIN)/pytest -m wheel

matrix: wheel
	PYTHON=$(PYTHON) UV=$(TOOLS)/uv tests/matrix.sh dist/*.whl $(VERSIONS)

fuzz: setup
	TF_MKL_RANDOM_GRAPHS=20000 $(BIN)/pytest -n 2 --timeout 0 tests/test_random_*.py

# Then builds a second copy of the package, and runs the kernel tests on that.
asan: setup build/compute/asan build/compute/tsan
	build/compute/asan
	build/compute/tsan
	rm -rf build/asan
	CXXFLAGS="-O1 -g1 -fsanitize=address" TF_MKL_STRICT_BUILD=1 $(BIN)/python setup.py -q build -b build/asan --build-lib build/asan/lib
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0 \
		PYTHONPATH=build/asan/lib $(BIN)/pytest -q -s -k "not native" \
		$(addprefix tests/test_,op_library.py fusion.py cheap_ops.py edge_values.py transformers.py restructuring.py gradients.py \
			recurrence.py attention.py convolution_forms.py norms_and_resizing.py narrow_layers.py \
			lookups.py interactions.py updates.py direct_calls.py junk_shapes.py non_finite.py int8_ranges.py \
			programs.py program_steps.py fusions.py random_fusions.py known_values.py \
			dropout.py cross_entropy.py optimizers.py recurrent_gradients.py decoders.py random_decoders.py)

clean:
	rm -rf $(VENV) build dist *.egg-info tf_mkl_passes/kernels/*.so tf_mkl_passes/kernels/lib
