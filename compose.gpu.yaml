# docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  worker:
    image: oncontour:gpu
    build: { context: ., dockerfile: docker/Dockerfile, target: gpu }
    environment:
      ONCONTOUR_RUNTIME__ENGINE: onnxruntime
      ONCONTOUR_RUNTIME__DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
