"""Run the GPU kernels on a CPU, with checks for bad addresses and races. It is imported only when asked for."""
