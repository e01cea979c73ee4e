"""Find the steady-state loops in a SASS listing, and sort their instructions into classes."""

import collections
import re

type Counts = collections.Counter[str]

CLASSES = {
    "matrix": r"HGMMA|HMMA",
    "float": r"F(ADD|MUL|FMA|MNMX|SEL|SETP)|H(ADD|MUL|FMA)2",
    "exp": r"MUFU",
    "convert": r"F2FP|F2F|I2FP?|PRMT",
    "memory": r"LD\w*|ST[GSLM]+|UTMA\w+|SHFL|MOVM",
    "sync": r"SYNCS|BAR|WARPGROUP|WARPSYNC|DEPBAR|ARRIVES|MEMBAR|FENCE|BRA|BSSY|BSYNC",
    "integer": r".*",  # and moves
}
_LINE = re.compile(r"^(\.L_x_\d+):|^\s*/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?([A-Z]\w*)(.*);", re.MULTILINE)


def classify(opcode: str) -> str:
    return next(name for name, pattern in CLASSES.items() if re.fullmatch(pattern, opcode))


def loops(sass: str, marker: str) -> list[Counts]:
    """Opcode counts on the shortest way from each `marker` instruction back to itself, shortest first.

    That is an iteration in which no barrier has to wait and no optional branch, such as a mask, is taken.
    """
    opcodes, successors = _flow_graph(sass)
    found: list[set[int]] = []
    for start, opcode in enumerate(opcodes):
        if re.fullmatch(marker, opcode):
            cycle = _shortest_cycle(start, successors)
            if cycle and cycle not in found:
                found.append(cycle)
    return [collections.Counter(opcodes[i] for i in cycle) for cycle in sorted(found, key=len)]


def _flow_graph(sass: str) -> tuple[list[str], list[list[int]]]:
    labels: dict[str, int] = {}
    instructions: list[list[str]] = []
    for label, *instruction in _LINE.findall(sass):
        if label:
            labels[label] = len(instructions)
        else:
            instructions.append(instruction)
    successors = []
    for index, (guard, opcode, operands) in enumerate(instructions):
        jumps = [labels[label] for label in re.findall(r"\.L_x_\d+", operands)] if opcode in ("BRA", "BRX") else []
        conditional = guard or (opcode == "BRA" and "," in operands)
        falls_through = conditional or opcode not in ("BRA", "BRX", "EXIT", "RET")
        if falls_through:
            jumps.append(index + 1)
        successors.append([i for i in jumps if i < len(instructions)])
    return [opcode for _, opcode, _ in instructions], successors


def _shortest_cycle(start: int, successors: list[list[int]]) -> set[int]:
    """Its instructions, or none if there is no way back to `start`."""
    came_from: dict[int, int] = {}
    queue = collections.deque([start])
    while queue and start not in came_from:
        here = queue.popleft()
        for there in successors[here]:
            if there not in came_from:
                came_from[there] = here
                queue.append(there)
    if start not in came_from:
        return set()
    cycle, here = {start}, came_from[start]
    while here != start:
        cycle.add(here)
        here = came_from[here]
    return cycle
