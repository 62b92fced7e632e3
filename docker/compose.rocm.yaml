# docker compose -f compose.yaml -f compose.rocm.yaml up
# The host needs the amdgpu driver.
services:
  corral:
    image: corral:rocm
    build:
      dockerfile: Dockerfile.rocm
      args:
        - GPU_TARGETS
    devices: [/dev/kfd, /dev/dri]
    # Numbers, since a group's name would be looked up in the image and not on the host.
    group_add:
      - "${VIDEO_GID:?set it to the number that getent group video shows}"
      - "${RENDER_GID:?set it to the number that getent group render shows}"
    environment:
      # Passed on only when set: ROCm does not take an empty value as unset.
      HSA_OVERRIDE_GFX_VERSION:
      ROCR_VISIBLE_DEVICES:
