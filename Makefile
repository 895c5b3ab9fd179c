# ONNX Runtime and TensorRT have no build for a Python later than the one in .python-version.
PYTHON ?= $(or $(shell command -v python$(file <.python-version)),python3)
# TensorRT 10's bindings need a Python from 3.10 to 3.12, which Debian 12 and Ubuntu 22.04 and 24.04 have as their own.
TENSORRT_PYTHON ?= /usr/bin/python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 $(if $(ALL),--all)
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT := libgirepository1.0-dev libcairo2-dev gir1.2-gst-plugins-base-1.0 gir1.2-gst-rtsp-server-1.0 gstreamer1.0-libav \
       $(addprefix gstreamer1.0-plugins-,base good bad ugly) chromium
REPORT ?= out/gpu-check
ARM_STACK ?= .venv-arm
# The real Python bindings of each supported TensorRT. The tests hold our calls against them.
TENSORRT := 10.3:tensorrt-cu12-bindings==10.3.0 10.16:tensorrt-cu12-bindings==10.16.1.11 \
            11:tensorrt-cu12-bindings==11.5.0.63

.PHONY: demo test test-arm test-setup system-packages check-installs lint compare compare-tiles compare-focus compare-tracks compare-training gpu-check gpu-wheels

demo: .venv/.installed
	$(BIN)/aeroedge demo -o out/demo

# With GStreamer's headers at hand, the camera tests run too; without them, they are skipped.
test: lint .venv/tensorrt/.installed
	if pkg-config --exists gobject-introspection-1.0 cairo; then $(MAKE) .venv/.gstreamer; fi
	$(PYTEST) -m 'not gpu and not realtime' --dist loadfile --no-loadscope-reorder
	$(PYTEST) -m gpu --gpu=simulated
	$(PYTEST) -m realtime

# JetPack 6's aarch64 Python and wheels, under an emulator. Needs qemu-user-static and micromamba.
test-arm: $(ARM_STACK)/.installed
	AEROEDGE_ARM_STACK=$(abspath $(ARM_STACK)) $(PYTEST) tests/arm

# For Debian and Ubuntu: what the tests of cameras and of the review page need. The two halves can run at once.
test-setup: system-packages .venv/tensorrt/.installed

system-packages:
	$(SUDO) apt-get update -qq
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(APT) > /dev/null

# Needs a package index, python3.10 and python3.12.
check-installs: .venv/.installed
	$(BIN)/python tests/check_installs.py

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# make compare MODELS='a.onnx b.onnx' DATA=folder GATE=folder CALIBRATION=folder
compare: .venv/.installed .venv-peer/.installed
	$(BIN)/python benchmarks/against_ultralytics.py --peer-python .venv-peer/bin/python --data $(DATA) \
	    --gate $(GATE) --calibration $(CALIBRATION) $(if $(FLOAT_ONLY),--float-only) $(MODELS)

# make compare-tiles MODEL=a.onnx DATA=folder CALIBRATION=folder
compare-tiles: .venv/.installed .venv-peer/.installed
	$(BIN)/python benchmarks/against_sahi.py --peer-python .venv-peer/bin/python --data $(DATA) \
	    --calibration $(CALIBRATION) $(if $(FLOAT_ONLY),--float-only) $(MODEL)

# make compare-focus MODEL=a.onnx DATA=folder [CLIPS=folder]
compare-focus: .venv/.installed .venv-peer/.installed
	$(BIN)/python benchmarks/focus_on_video.py --peer-python .venv-peer/bin/python --data $(DATA) \
	    $(if $(CLIPS),--clips $(CLIPS)) $(MODEL)

# make compare-tracks ENGINE=engines/starter DATA=folder
compare-tracks: .venv/.installed .venv-peer/.installed
	$(BIN)/python benchmarks/against_trackers.py --peer-python .venv-peer/bin/python --data $(DATA) $(ENGINE)

# make compare-training DATA=folder
compare-training: .venv/.installed .venv-peer/.installed
	$(BIN)/python benchmarks/training_speed.py --peer-python .venv-peer/bin/python --data $(DATA)

# Uses python3, or $(PYTHON), as it is, with no network. MODEL=file.onnx is timed besides the starter, on IMAGE=picture.jpg.
gpu-check: PYTHON = python3
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py --report $(REPORT) $(if $(MODEL),--model $(MODEL)) $(if $(IMAGE),--image $(IMAGE))

# Run where there is a network: fetches what a stock PyTorch machine lacks, for gpu-check to use from wheels/.
gpu-wheels:
	$(PYTHON) -m pip download --no-deps --only-binary=:all: --python-version 3.12 -d wheels \
	    --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 msgspec onnx-graphsurgeon onnxsim \
	    nvidia-ml-py psutil

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -U pip
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@

.venv/.gstreamer: | .venv/.installed
	$(BIN)/python -m pip install -q -e '.[gstreamer]'
	touch $@

.venv/tensorrt/.installed: Makefile | .venv/.installed
	for entry in $(TENSORRT); do \
	    $(BIN)/python -m pip --python $(TENSORRT_PYTHON) install -q -U --no-deps \
	        --target .venv/tensorrt/$${entry%%:*} $${entry#*:} || exit; \
	done
	ln -sf "$$(command -v $(TENSORRT_PYTHON))" .venv/tensorrt/python
	touch $@

$(ARM_STACK)/.installed: pyproject.toml tests/arm/emulator.py | .venv/.installed
	rm -f $@
	$(BIN)/python -m tests.arm.emulator $(ARM_STACK)
	touch $@

# Ultralytics is AGPL and no dependency of ours, so it lives apart. Its OpenVINO export needs torch.jit.trace, which torch 2.16 lacks.
.venv-peer/.installed: Makefile
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/python -m pip install -q ultralytics==8.4.190 torch==2.13.0 onnx onnxruntime openvino nncf \
	    sahi==0.12.8 trackers==2.6.1 msgspec av
	touch $@
