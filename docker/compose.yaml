# The onboard service. docs/install.md has the steps. Remove the devices and the socket that your aircraft lacks.
services:
  aeroedge:
    build:
      context: ..
      dockerfile: docker/jetpack${JETPACK:-6}.Dockerfile
      network: host  # JetPack 6's kernel lacks iptable_raw, which the bridge network needs since Docker 28
    image: aeroedge
    runtime: nvidia
    network_mode: host  # for RTSP, RTP and MAVLink over UDP; it too keeps off the bridge
    devices:
      - /dev/video0
      - /dev/ttyTHS1
    volumes:
      - ${AEROEDGE_DATA:-/var/lib/aeroedge}:/data
      - /tmp/argus_socket:/tmp/argus_socket
      - /etc/nv_tegra_release:/etc/nv_tegra_release:ro
    command: >-
      detect engines/starter csi://0 --pose /dev/ttyTHS1:921600 --camera camera.toml
      --jsonl flight.jsonl --geojson flight.geojson --video flight.mp4
    restart: unless-stopped
    stop_grace_period: 30s
    logging:
      driver: local  # it rotates, so logs cannot fill the disk
