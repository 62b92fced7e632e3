# docker compose -f compose.yaml -f compose.cuda.yaml up
# The host needs the NVIDIA Container Toolkit.
services:
  corral:
    image: corral:cuda
    build:
      dockerfile: Dockerfile.cuda
      args:
        - CUDA_ARCHITECTURES
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
