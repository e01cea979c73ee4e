"""The native backend for CPUs: C++ that is compiled for the host at first use, and called through JAX's FFI."""
