"""Compile for an NVIDIA GPU on a machine that has none, and inspect the result. Nothing here is a timing."""

from jaxattn.offline.devices import ARCHITECTURES, describe_gpu, describe_gpus
from jaxattn.offline.machine_code import KernelReport
from jaxattn.offline.program import Report, report
from jaxattn.offline.replay import balance

__all__ = ["ARCHITECTURES", "KernelReport", "Report", "balance", "describe_gpu", "describe_gpus", "report"]
