#!/bin/sh
# install.sh CHECKOUT EXTRAS: puts aeroedge in /opt/aeroedge, beside the image's own TensorRT, NumPy and OpenCV.
# It never imports TensorRT, whose libraries a Jetson mounts only when the container runs.
set -eu
checkout=$1 extras=$2

apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    python3-venv python3-gi gir1.2-gst-plugins-base-1.0 gstreamer1.0-plugins-base gstreamer1.0-plugins-good \
    gstreamer1.0-plugins-bad gstreamer1.0-plugins-ugly gstreamer1.0-libav
rm -rf /var/lib/apt/lists/*

python3 -m venv --system-site-packages /opt/aeroedge
python3 -c 'import cv2' 2>/dev/null || extras=$extras,opencv
/opt/aeroedge/bin/pip install --no-cache-dir --upgrade pip
/opt/aeroedge/bin/pip install --no-cache-dir --prefer-binary "${checkout}[${extras}]"
if [ "$(uname -m)" = aarch64 ]; then
    # Away from the board, pip sees no Tegra kernel and may bring an NVRTC, which would hide the image's own.
    /opt/aeroedge/bin/pip uninstall --quiet --yes nvidia-cuda-nvrtc nvidia-cuda-nvrtc-cu12
    # This needs no GPU, and fails the build if the image's own is not found.
    /opt/aeroedge/bin/python -c 'from aeroedge.runtime.cuda.program import compile_cubin; compile_cubin("8.7")'
fi
/opt/aeroedge/bin/aeroedge --version
