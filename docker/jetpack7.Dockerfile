# For JetPack 7.2. Build it on the board, from the checkout's root:
#   docker build -f docker/jetpack7.Dockerfile -t aeroedge .
FROM nvcr.io/nvidia/tensorrt:26.03-py3
COPY . /tmp/aeroedge
RUN /tmp/aeroedge/docker/install.sh /tmp/aeroedge cuda13,flight,benchmark && rm -rf /tmp/aeroedge
ENV PATH=/opt/aeroedge/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=all
WORKDIR /data
ENTRYPOINT ["aeroedge"]
CMD ["doctor"]
