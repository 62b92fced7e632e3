# Builds the wheels and the images. For a tag such as v1.2.3 it also drafts a release with the
# wheels, and pushes the images to the repository's variable IMAGE_REPOSITORY, if that is set.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        # Each on the oldest system that can build it, since a wheel needs its builder's glibc.
        include:
          - { backend: cpu, runner: ubuntu-22.04 }
          - { backend: cpu, runner: ubuntu-24.04-arm, cc: gcc-14, cxx: g++-14 }
          - { backend: cuda, runner: ubuntu-22.04 }
          - { backend: vulkan, runner: ubuntu-24.04 }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - if: matrix.backend == 'vulkan'
        run: sudo apt-get update && sudo apt-get install -y glslc libvulkan-dev spirv-headers
      - run: make wheel
        env:
          BACKEND: ${{ matrix.backend }}
          CC: ${{ matrix.cc || 'gcc' }}
          CXX: ${{ matrix.cxx || 'g++' }}
      - name: Check the wheel
        if: matrix.backend == 'cpu'
        run: make install WHEEL="$(echo dist/*.whl)" && .venv/bin/corral selftest
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.backend }}-${{ runner.arch }}
          path: dist/*.whl
          if-no-files-found: error

  image:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { backend: cpu, dockerfile: docker/Dockerfile }
          - { backend: cuda, dockerfile: Dockerfile.cuda }
          - { backend: rocm, dockerfile: Dockerfile.rocm }
          - { backend: vulkan, dockerfile: docker/Dockerfile.vulkan }
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    env:
      BACKEND: ${{ matrix.backend }}
      DOCKERFILE: ${{ matrix.dockerfile }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Make room for the vendors' base images
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache
      - run: docker build --file "$DOCKERFILE" --tag corral .
      - name: Take the ROCm wheel from the image's build, which has the only ROCm here
        if: matrix.backend == 'rocm'
        run: |
          docker build --file "$DOCKERFILE" --target build --tag builder .
          docker cp "$(docker create builder):/src/dist" .
      - if: matrix.backend == 'rocm'
        uses: actions/upload-artifact@v7
        with:
          name: wheel-rocm-${{ runner.arch }}
          path: dist/*.whl
          if-no-files-found: error
      - name: Push the image
        if: github.ref_type == 'tag' && vars.IMAGE_REPOSITORY != ''
        env:
          REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
          # The defaults suit GitHub's own registry.
          REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN || github.token }}
        run: |
          docker login "${REPOSITORY%%/*}" --username "$REGISTRY_USER" --password-stdin <<< "$REGISTRY_TOKEN"
          for tag in "$BACKEND" "$GITHUB_REF_NAME-$BACKEND"; do
            docker tag corral "$REPOSITORY:$tag"
            docker push "$REPOSITORY:$tag"
          done

  release:
    if: github.ref_type == 'tag'
    needs: [wheel, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: wheel-*
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --verify-tag ./*.whl
        env:
          GH_TOKEN: ${{ github.token }}
