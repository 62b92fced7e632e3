# docker compose -f compose.yaml -f compose.vulkan.yaml up
# The host needs only its kernel's Intel or AMD driver. The image brings Mesa.
services:
  corral:
    image: corral:vulkan
    build:
      dockerfile: docker/Dockerfile.vulkan
    devices: [/dev/dri]
    # A number, since a group's name would be looked up in the image and not on the host.
    group_add:
      - "${RENDER_GID:?set it to the number that getent group render shows}"
    environment:
      # Passed on only when set: an empty value would hide every GPU.
      GGML_VK_VISIBLE_DEVICES:
