"""The Triton backend: one set of kernels for sm_80 and later, which also run on a CPU in an interpreter."""
