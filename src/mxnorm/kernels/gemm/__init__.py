"""GEMM kernels that decode quantised operands in registers: the small-M GEMM and the fix-up of a rebased GEMM."""
