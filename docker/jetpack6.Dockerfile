# For JetPack 6.1 and 6.2. Build it on the board, from the checkout's root:
#   docker build --network host -f docker/jetpack6.Dockerfile -t aeroedge .
# Run it with --network host too: JetPack 6's kernel lacks iptable_raw, which the bridge network needs since Docker 28.
FROM nvcr.io/nvidia/l4t-jetpack:r36.4.0
COPY . /tmp/aeroedge
RUN /tmp/aeroedge/docker/install.sh /tmp/aeroedge cuda12,flight,benchmark && rm -rf /tmp/aeroedge
ENV PATH=/opt/aeroedge/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=all
WORKDIR /data
ENTRYPOINT ["aeroedge"]
CMD ["doctor"]
