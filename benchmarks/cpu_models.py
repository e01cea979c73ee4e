"""The parts of `benchmarks.cpu` for the attention of particular models: MLA beside Torch, and the cost of chunks."""

import dataclasses

from benchmarks.cpu_rivals import ours
from benchmarks.cpu_targets import Verdict
from benchmarks.cpu_timing import cold_medians, fastest
from benchmarks.torch_baseline import check_agreement, latent_decode
from benchmarks.workloads import CPU_CHUNKED_WORKLOADS, CPU_LATENT_WORKLOADS, chunks_alone, flops


def latent(dtype: str, rounds: int | None) -> list[Verdict]:
    columns = ("jaxattn", "xla", "Torch", "GFLOP/s")
    print(f"\n{f'MLA decode, {dtype}, ms':26}" + "".join(f"{column:>10}" for column in columns))
    found = []
    for name, workload in CPU_LATENT_WORKLOADS.items():
        workload = dataclasses.replace(workload, dtype=dtype)
        arguments = workload.arguments()
        default, xla = ours(workload, *arguments), ours(workload, *arguments, backend="xla")
        forms = latent_decode(workload, *arguments)
        form = fastest(forms, trials=2)
        expected = forms[form]()
        check_agreement(default(), expected)
        check_agreement(xla(), expected)
        seconds = cold_medians({"default": default, "xla": xla, "torch": forms[form]}, rounds)
        cells = "".join(f"{each * 1e3:10.2f}" for each in seconds.values())
        print(f"{name:26}{cells}{flops(workload) / seconds['default'] / 1e9:10.0f}  Torch with {form}", flush=True)
        found.append(Verdict(f"MLA, {name}: speed over Torch", seconds["torch"] / seconds["default"], at_least=2))
    return found


def chunks(rounds: int | None) -> list[Verdict]:
    print(f"\n{'chunks of 1,024, bfloat16, ms':30}{'in 32,768 keys':>16}{'alone':>10}")
    found = []
    for name, workload in CPU_CHUNKED_WORKLOADS.items():
        alone = chunks_alone(workload)
        calls = {"chunked": ours(workload, *workload.arguments()), "alone": ours(alone, *alone.arguments())}
        for call in calls.values():
            call()
        seconds = cold_medians(calls, rounds)
        print(f"{name:30}{seconds['chunked'] * 1e3:16.2f}{seconds['alone'] * 1e3:10.2f}", flush=True)
        ratio = seconds["chunked"] / seconds["alone"]
        found.append(Verdict(f"{name}: time over that of the chunk alone", ratio, at_most=1.2))
    return found
