# Each target makes the environment that it needs, in a folder named .venv*.
PYTHON ?= python3
# cu12 or cu13 where there is a GPU, and nothing where there is none.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/cu\1/p')
PACKAGING := pyproject.toml setup.py $(shell find gpuflow -name '*.[ch]')
# Tests run side by side, so their libraries get one thread each. They start hundreds of interpreters, which must not
# each compile gpuflow anew.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 python -m pytest
OUT ?= build/gpu-results

.PHONY: demo test lint test-dask-cuda test-cuda-libraries test-slurm wheels wheels-openmm gpu

.venv/installed: EXTRAS = test,lint
.venv-demo/installed: EXTRAS = workflows$(CUDA:%=,%)
.venv-dask-cuda/installed .venv-cuda-libraries/installed: EXTRAS = test,cu13
%/installed: $(PACKAGING)
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --disable-pip-version-check uv
	$*/bin/uv pip install --quiet --compile-bytecode --python $*/bin/python --editable '.[$(EXTRAS)]'
	touch $@

# pip finds PyTorch's CUDA build in places where uv does not look.
.venv-cuda-libraries/libraries: .venv-cuda-libraries/installed
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check torch==2.14.1 torchvision==0.29.1 timm 'jax[cuda13]' 'openmm[cuda13]'
	touch $@

demo: export PATH := $(CURDIR)/.venv-demo/bin:$(PATH)
demo: export DASK_GPUFLOW__STORE := build/demo-store
demo: .venv-demo/installed
	rm -rf build/demo-store
	gpuflow run --name cold --capacity 200MB workflows/denoise.py --check
	gpuflow run --name warm --capacity 200MB workflows/denoise.py --check
	gpuflow show
	gpuflow predict
	gpuflow report -o build/demo-report.html

test lint test-slurm: export PATH := $(CURDIR)/.venv/bin:$(PATH)
test: .venv/installed
	$(PYTEST) -n 3 --dist loadfile -m 'not gpu and not slurm' $(ARGS)

lint: .venv/installed
	ruff check .
	ruff format --check .
	mypy
	lint-imports

# The cluster tests again, with the real dask-cuda and the Dask that it pins. They need no GPU.
test-dask-cuda: export PATH := $(CURDIR)/.venv-dask-cuda/bin:$(PATH)
test-dask-cuda: .venv-dask-cuda/installed
	$(PYTEST) -n 3 --dist loadfile -m 'not gpu and not slurm' tests/cluster tests/cuda tests/tasks tests/launch tests/plugins/test_gpus.py tests/workflows/test_throughput.py $(ARGS)

# The CUDA builds of PyTorch, JAX, CuPy, Numba and OpenMM, on the fake GPU. timm runs here too, since torchvision needs
# that build of PyTorch.
test-cuda-libraries: export PATH := $(CURDIR)/.venv-cuda-libraries/bin:$(PATH)
test-cuda-libraries: .venv-cuda-libraries/libraries
	$(PYTEST) -n 2 --dist loadfile -m 'not gpu and not slurm' tests/cuda_libraries tests/workflows/test_inference.py $(ARGS)

test-slurm: .venv/installed
	tests/slurm/with-slurm.sh env $(PYTEST) -m slurm tests/slurm $(ARGS)

# What a GPU machine with no network needs beyond the scientific Python stack. See docs/benchmarks.md.
GPU_PYTHON_VERSION ?= 3.12
wheels:
	rm -rf wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version $(GPU_PYTHON_VERSION) \
		$(foreach glibc,2014 _2_17 _2_24 _2_28,--platform manylinux$(glibc)_x86_64) --dest wheels -r benchmarks/gpu-wheels.txt

# Apart, since they add 17 MB and need glibc 2.34.
wheels-openmm: wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version $(GPU_PYTHON_VERSION) \
		--platform manylinux_2_34_x86_64 --dest wheels openmm==8.6.1 openmm-cuda-13==8.6.1

gpu:
	$(PYTHON) -m benchmarks.gpu $(PARTS) -o $(OUT)
