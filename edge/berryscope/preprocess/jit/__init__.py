"""Compilation of the CPU kernels with LLVM."""
