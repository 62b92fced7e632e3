# Included by llama.cpp's project() call, for a wheel that brings what its machine may lack.
include(${CMAKE_CURRENT_LIST_DIR}/lean.cmake)

# A wheel cannot hold links, so each library would be there under three names in two folders.
# This also puts the backends that are loaded at run time beside libllama, where Corral looks.
set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON CACHE BOOL "" FORCE)
set(CMAKE_INSTALL_LIBDIR llama_cpp/lib CACHE PATH "" FORCE)
set(CMAKE_INSTALL_BINDIR llama_cpp/lib CACHE PATH "" FORCE)

# GCC's OpenMP library is often installed only with the compiler.
if(GGML_BACKEND_DL AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
    execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=libgomp.so.1
        OUTPUT_VARIABLE openmp OUTPUT_STRIP_TRAILING_WHITESPACE)
    file(REAL_PATH "${openmp}" openmp)
    install(FILES "${openmp}" DESTINATION llama_cpp/lib RENAME libgomp.so.1)
endif()

# Copied, and not required as packages, since PyTorch pins other versions of the same packages.
if(DEFINED ENV{CORRAL_FETCHED_CUDA})
    set(folder "$ENV{CORRAL_FETCHED_CUDA}/lib")
    file(GLOB runtime "${folder}/libcudart.so.*" "${folder}/libcublas*.so.*" "${folder}/libnvrtc*.so.*")
    install(FILES ${runtime} DESTINATION llama_cpp/lib)
    set(CMAKE_INSTALL_RPATH_USE_LINK_PATH OFF)
endif()
