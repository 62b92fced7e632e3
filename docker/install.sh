#!/bin/sh
# Installs the compiled wheel and Corral, at the locked versions, into a new virtual environment.
set -eu

python3 -m venv "$1"
"$1/bin/pip" install --no-cache-dir --constraint requirements.lock wheels/*.whl .

# A wheel cannot hold links, so it has each of llama.cpp's libraries under three names in each of
# two folders. A GPU backend's library is by far the largest file, so only one copy stays.
cd "$1"/lib/python*/site-packages
for library in llama_cpp/lib/*.so.*.*; do
    name=$(basename "${library%%.so.*}")
    for copy in lib/"$name".so* llama_cpp/lib/"$name".so*; do
        if [ "$copy" != "$library" ] && cmp -s "$library" "$copy"; then
            ln -sfr "$library" "$copy"
        fi
    done
done
