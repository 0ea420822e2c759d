"""Compile the built-in kernels to the PTX that the server embeds. Needs no GPU.

With --check, write nothing, and fail if a committed file is out of date.
"""

import argparse
import ctypes
import importlib.metadata
import sys
from pathlib import Path

KERNELS = Path(__file__).resolve().parent.parent / "server" / "cuda" / "kernels"
# A driver refuses PTX newer than itself, so the compiler is the oldest supported CUDA's.
WHEEL = "nvidia-cuda-nvrtc-cu12"
OLDEST_TARGET = 52
NEWER_TARGETS = {"attention.cu": 80}


def load_nvrtc() -> ctypes.CDLL:
    wheel = importlib.metadata.distribution(WHEEL)
    if not wheel.version.startswith("12.0."):
        sys.exit(f"{WHEEL} is {wheel.version}; install scripts/requirements.txt")
    folder = Path(str(wheel.locate_file("nvidia/cuda_nvrtc/lib")))
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.0"))
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def fetch_text(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{what}"](program, text)
    return text.value.decode()


def compile_to_ptx(nvrtc: ctypes.CDLL, source: Path) -> str:
    program = ctypes.c_void_p()
    name = source.name.encode()
    headers = sorted(KERNELS.glob("*.cuh"))
    strings = ctypes.c_char_p * len(headers)
    texts, names = strings(*(h.read_bytes() for h in headers)), strings(*(h.name.encode() for h in headers))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), name, len(headers), texts, names)
    options = [b"--gpu-architecture=compute_%d" % NEWER_TARGETS.get(source.name, OLDEST_TARGET), b"--std=c++17"]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    log = fetch_text(nvrtc, program, "ProgramLog")
    if status != 0 or log.strip():
        sys.exit(f"{source.name} does not compile cleanly:\n{log}")
    lines = (" ".join(line.split()) for line in fetch_text(nvrtc, program, "PTX").splitlines())
    header = f"// @generated from {source.name} by scripts/build_ptx.py. Do not edit.\n"
    return header + "".join(f"{line}\n" for line in lines if line and not line.startswith("//"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    nvrtc = load_nvrtc()
    for source in sorted(KERNELS.glob("*.cu")):
        target, ptx = source.with_suffix(".ptx"), compile_to_ptx(nvrtc, source)
        if not check:
            target.write_text(ptx)
        elif not target.exists() or target.read_text() != ptx:
            sys.exit(f"{target.name} is out of date; run scripts/build_ptx.py")
        print(f"{target.name} is up to date")


if __name__ == "__main__":
    main()
