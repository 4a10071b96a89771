"""Triton chooses every descriptor, swizzle and address of these kernels, and the emulator's tcgen05 runs them."""

import ctypes
import re
import subprocess

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ptx_to_cpp import translate
from support import EMULATOR, ROOT

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}


@triton.jit
def products(q, k, v, out, ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, TRANSPOSES: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    of_rows, of_keys = tl.arange(0, ROWS)[:, None] * WIDTH + columns, tl.arange(0, KEYS)[:, None] * WIDTH + columns
    queries, keys, values = tl.load(q + of_rows), tl.load(k + of_keys), tl.load(v + of_keys)
    if TRANSPOSES:
        scores = tl.trans(tl.dot(keys, tl.trans(queries)).to(values.dtype))
    else:
        scores = tl.dot(queries, tl.trans(keys)).to(values.dtype)
    tl.store(out + of_rows, tl.dot(scores, values))


def ptx_for(dtype, **constants):
    signature = dict.fromkeys("qkv", "*" + dtype) | {"out": "*fp32"} | dict.fromkeys(constants, "constexpr")
    source = ASTSource(products, signature, constants, {(i,): [["tt.divisibility", 16]] for i in range(4)})
    return triton.compile(source, target=GPUTarget("cuda", 100, 32), options={"num_warps": 4}).asm["ptx"]


class Launch(ctypes.Structure):
    _fields_ = (("sizes", ctypes.c_uint * 7), ("rest", ctypes.c_void_p * 3))


def run_on_emulator(ptx, tensors, folder):
    """Returns the emulator's complaint, if it has one."""
    (folder / "kernel.cpp").write_text(translate(ptx))
    command = ["c++", "-w", "-shared", "-fPIC", f"-I{ROOT}", "kernel.cpp", EMULATOR["FLASHT_DRIVER"]]
    subprocess.run(command, cwd=folder, check=True)
    driver, shared_bytes, complaint = ctypes.CDLL(EMULATOR["FLASHT_DRIVER"]), 200 << 10, ctypes.c_char_p()
    context, library, kernel = (ctypes.c_void_p() for _ in range(3))
    params = (ctypes.c_uint64 * 8)(*(tensor.data_ptr() for tensor in tensors))
    assert not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) + driver.cuCtxSetCurrent(context)
    assert not driver.cuLibraryLoadData(ctypes.byref(library), (folder / "a.out").read_bytes(), *[None] * 6)
    assert not driver.cuLibraryGetKernel(ctypes.byref(kernel), library, b"kernel")
    assert not driver.cuKernelSetAttribute(8, shared_bytes, kernel, 0)
    launch, arguments = Launch((1, 1, 1, 128, 1, 1, shared_bytes)), ctypes.pointer(ctypes.pointer(params))
    if status := driver.cuLaunchKernelEx(ctypes.byref(launch), kernel, arguments, None):
        driver.cuGetErrorString(status, ctypes.byref(complaint))
    return complaint.value


def is_exact(folder, dtype, rows, keys, width, transposes=False, edit=str):
    q, k, v = (torch.randint(-1, 2, (count, width)).to(DTYPES[dtype]) for count in (rows, keys, keys))
    out = torch.full((rows, width), torch.nan)
    ptx = ptx_for(dtype, ROWS=rows, KEYS=keys, WIDTH=width, TRANSPOSES=transposes)
    assert "tcgen05.mma" in ptx
    complaint = run_on_emulator(edit(ptx), (q, k, v, out), folder)
    return complaint or out.equal((q.float() @ k.float().T).to(v.dtype).float() @ v.float())


@pytest.mark.parametrize(
    "case",
    [
        ("bf16", 128, 128, 128),
        ("fp16", 128, 64, 64),
        ("fp16", 64, 64, 32),
        ("bf16", 128, 32, 16),
        ("fp8e4nv", 128, 128, 128),
        ("bf16", 128, 128, 64, True),
        ("fp16", 64, 128, 128, True),
    ],
)
def test_the_result_is_exact(tmp_path, case):
    assert is_exact(tmp_path, *case) is True


def test_a_changed_descriptor_would_show(tmp_path):
    def halve_strides(ptx):
        return re.sub(r"\b46117\d{14}\b", lambda found: str(int(found[0]) - (32 << 32)), ptx)

    assert is_exact(tmp_path, "fp16", 128, 64, 64, edit=halve_strides) is False
