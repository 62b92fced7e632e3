# Included by llama.cpp's project() call. The bindings force libllama-common on, although Python
# never loads it; a plain variable outranks their cache entry and saves most of the compile.
set(LLAMA_BUILD_COMMON OFF)
