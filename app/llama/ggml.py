"""The parts of ggml's backend API that llama-cpp-python does not bind."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from llama_cpp import llama_cpp


class DeviceProperties(ctypes.Structure):
    """`ggml_backend_dev_props`."""

    _fields_ = [
        ("name", c_char_p),
        ("description", c_char_p),
        ("memory_free", c_size_t),
        ("memory_total", c_size_t),
        ("type", c_int),
        ("device_id", c_char_p),
        ("capabilities", c_bool * 5),
    ]


class BufferOverride(ctypes.Structure):
    """`llama_model_tensor_buft_override`: where tensors whose names match are stored."""

    _fields_ = [("pattern", c_char_p), ("buffer_type", c_void_p)]


def bind(name: str, result: Any, *arguments: Any) -> Any:
    # Through libllama: a wheel holds several copies of libggml, each with a registry of its own.
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp._lib))


def address_of(symbol: str) -> int:
    return ctypes.addressof(c_void_p.in_dll(llama_cpp._lib, symbol))


device_count = bind("ggml_backend_dev_count", c_size_t)
device_at = bind("ggml_backend_dev_get", c_void_p, c_size_t)
device_name = bind("ggml_backend_dev_name", c_char_p, c_void_p)
device_type = bind("ggml_backend_dev_type", c_int, c_void_p)
device_properties = bind("ggml_backend_dev_get_props", None, c_void_p, POINTER(DeviceProperties))
device_backend = bind("ggml_backend_dev_backend_reg", c_void_p, c_void_p)

backend_count = bind("ggml_backend_reg_count", c_size_t)
backend_at = bind("ggml_backend_reg_get", c_void_p, c_size_t)
backend_named = bind("ggml_backend_reg_by_name", c_void_p, c_char_p)
backend_name = bind("ggml_backend_reg_name", c_char_p, c_void_p)
backend_function = bind("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
backend_device_count = bind("ggml_backend_reg_dev_count", c_size_t, c_void_p)
backend_device_at = bind("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)

cpu_buffer_type = bind("ggml_backend_cpu_buffer_type", c_void_p)
buffer_type_is_host = bind("ggml_backend_buft_is_host", c_bool, c_void_p)
buffer_type_device = bind("ggml_backend_buft_get_device", c_void_p, c_void_p)

type_name = bind("ggml_type_name", c_char_p, c_int)


class GgufParams(ctypes.Structure):
    """`gguf_init_params`."""

    _fields_ = [("no_alloc", c_bool), ("context", c_void_p)]


gguf_open = bind("gguf_init_from_file", c_void_p, c_char_p, GgufParams)
gguf_close = bind("gguf_free", None, c_void_p)
gguf_tensor_count = bind("gguf_get_n_tensors", c_int64, c_void_p)
gguf_tensor_name = bind("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
gguf_tensor_size = bind("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
gguf_tensor_offset = bind("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)
gguf_data_offset = bind("gguf_get_data_offset", c_size_t, c_void_p)
