#!/bin/sh
# Compiles the llama-cpp-python that pin.txt names into wheels/. Arguments are more CMake flags.
set -eu

# The image runs on other machines than the one that builds it, so the CPU code is fixed at AVX2.
# Each extension is named, or SOURCE_DATE_EPOCH would turn them all off. Arm ignores them.
portable="-DGGML_NATIVE=OFF -DGGML_SSE42=ON -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_BMI2=ON -DGGML_FMA=ON -DGGML_F16C=ON"
export CMAKE_ARGS="-DCMAKE_PROJECT_llama.cpp_INCLUDE=$PWD/scripts/lean.cmake -DGGML_RPC=ON $portable $*"

python3 -m venv builder
builder/bin/pip wheel --no-cache-dir --no-deps --no-binary llama-cpp-python \
    --wheel-dir wheels --requirement pin.txt
