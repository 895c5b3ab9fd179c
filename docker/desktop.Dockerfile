# For an x86 machine with an RTX card and a CUDA 13 driver. Build it, from the checkout's root:
#   docker build -f docker/desktop.Dockerfile -t aeroedge .
FROM nvcr.io/nvidia/tensorrt:26.03-py3
COPY . /tmp/aeroedge
RUN /tmp/aeroedge/docker/install.sh /tmp/aeroedge cuda13,openvino,flight,benchmark && rm -rf /tmp/aeroedge
ENV PATH=/opt/aeroedge/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=all
WORKDIR /data
ENTRYPOINT ["aeroedge"]
CMD ["doctor"]
