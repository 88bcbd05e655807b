"""CUDA C++ to PTX, with the NVRTC of NVIDIA's pip package."""

import ctypes
import functools
import importlib.metadata
import pathlib


def package_folder(name):
    return pathlib.Path(str(importlib.metadata.distribution(name).locate_file("nvidia/cu13")))


@functools.cache
def library():
    folder = package_folder("nvidia-cuda-nvrtc") / "lib"
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.13.0"))
    return ctypes.CDLL(str(folder / "libnvrtc.so.13"))


def read_output(program, what):
    size = ctypes.c_size_t()
    getattr(library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(library(), f"nvrtcGet{what}")(program, text)
    return text.value.decode()


@functools.cache
def ptx_of(source, sm="90a", *options):
    options = (f"-I{pathlib.Path(__file__).parent}", *options)
    program = ctypes.c_void_p()
    library().nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k.cu", 0, None, None)
    flags = [f.encode() for f in (f"-arch=compute_{sm}", "-std=c++17", "--no-cache", *options)]
    try:
        array = (ctypes.c_char_p * len(flags))(*flags)
        if library().nvrtcCompileProgram(program, len(flags), array):
            raise RuntimeError(read_output(program, "ProgramLog"))
        return read_output(program, "PTX")
    finally:
        library().nvrtcDestroyProgram(ctypes.byref(program))
