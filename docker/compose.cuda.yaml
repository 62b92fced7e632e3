# docker compose -f compose.yaml -f compose.cuda.yaml up
# The host needs the NVIDIA Container Toolkit.
services:
  corral:
    image: corral:cuda
    build:
      dockerfile: Dockerfile.cuda
      args:
        - CUDA_ARCHITECTURES
        # Under another name, since many hosts set CUDA_VERSION to something that is no image's tag.
        - CUDA_VERSION=${CUDA_IMAGE_VERSION:-12.8.1}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
