"""The GEMM back ends, and the table that selects one."""
