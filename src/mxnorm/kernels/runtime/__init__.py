"""Compiles, caches and launches kernels. Only triton_api.py uses Triton's internals."""
