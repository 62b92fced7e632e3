#!/bin/sh
# Prints the CUDA image's default architectures, less those that this nvcc does not know:
# CUDA 13 dropped everything before 75, and the newest cards came with 12.8 and 12.9.
set -eu

# llama.cpp's own list, plus native code for the A100 (80) and the H100 (90). "real" is native
# code, "virtual" is compiled by the driver on first use, and a bare number is both.
wanted="50-virtual 61-virtual 70-virtual 75-virtual 80 86-real 89-real 90 103-real 120a-real 121a-real"
known=$(nvcc --list-gpu-code)

list=""
for architecture in $wanted; do
    if echo "$known" | grep -qx "sm_${architecture%%[!0-9]*}"; then
        list="$list;$architecture"
    fi
done
echo "${list#;}"
