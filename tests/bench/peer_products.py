"""Answers the requests for products of kernel_rates.cpp with a library's rate. Its argument is MKL, oneDNN or a BLAS
library's file. The first two are the copies in PyTorch."""

import ctypes
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor


def through_blas(file: str, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Callable[[], object]:
    """BLAS counts down the columns, so it gets the factors in the other order."""
    library = ctypes.CDLL(file)
    gemm = library.sgemm_ if a.dtype == torch.float32 else library.gemm_bf16bf16f32
    rows, depth = (a.T if transpose_a else a).shape
    columns = b.shape[0 if transpose_b else 1]
    out = torch.zeros(rows, columns)

    def sizes(*values: int) -> list[object]:
        return [ctypes.pointer(ctypes.c_int(value)) for value in values]

    def matrix(tensor: Tensor) -> list[object]:
        return [ctypes.c_void_p(tensor.data_ptr()), *sizes(tensor.stride(0))]

    one, zero = (ctypes.pointer(ctypes.c_float(value)) for value in (1, 0))
    flags = [b"T" if transposed else b"N" for transposed in (transpose_b, transpose_a)]
    return lambda: gemm(*flags, *sizes(columns, rows, depth), one, *matrix(b), *matrix(a), zero, *matrix(out))


def through_onednn(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Callable[[], object]:
    """PyTorch sends it every product in bf16, but in fp32 only the three of a linear layer on its own tensors."""
    if a.dtype == torch.bfloat16:
        left, right = a.T if transpose_a else a, b.T if transpose_b else b
        out = left @ right
        return lambda: torch.mm(left, right, out=out)
    own_a, own_b = a.to_mkldnn(), b.to_mkldnn()
    if transpose_b:
        return lambda: torch.ops.aten.mkldnn_linear(own_a, own_b)
    if transpose_a:
        weight = torch.empty(a.shape[1], b.shape[1])
        return lambda: torch.mkldnn_linear_backward_weights(own_a, own_b, weight, False)
    return lambda: torch.ops.aten.mkldnn_linear_backward_input([a.shape[0], b.shape[1]], own_a, b)


def main() -> None:
    name = sys.argv[1]
    file = str(Path(torch.__file__).parent / "lib/libtorch_cpu.so") if name == "MKL" else name
    for line in sys.stdin:
        seconds, precision, _, *numbers = line.split()
        rows, columns, depth, transpose_a, transpose_b = map(int, numbers)
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        a = torch.randn((depth, rows) if transpose_a else (rows, depth), dtype=dtype)
        b = torch.randn((columns, depth) if transpose_b else (depth, columns), dtype=dtype)
        operands = (a, b, bool(transpose_a), bool(transpose_b))
        multiply = through_onednn(*operands) if name == "oneDNN" else through_blas(file, *operands)
        multiply()
        rounds, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < float(seconds):
            multiply()
            rounds += 1
        print(2 * rounds * rows * columns * depth / elapsed, flush=True)


if __name__ == "__main__":
    main()
