"""Lists the launches of a program that XLA compiled for a GPU, and the bytes that each moves.

- One instruction is one launch. That is a lower bound, because a large sort is several kernels.
- A launch reads each operand once and writes each result once, whether or not L2 holds it.
- Within a fusion, a slice reads only its part, and a scatter writes only its updates. A gather from
  an array that is larger than L2 reads as much as it gathers.
"""

import collections
import math
import re
from typing import NamedTuple

_L2_BYTES = 50e6
_NO_LAUNCH = {
    *("parameter", "constant", "bitcast", "tuple", "get-tuple-element"),
    *("opt-barrier", "after-all", "add-dependency"),
}
_UPDATE_OPERAND = {"scatter": 2, "dynamic-update-slice": 1}  # These work in place.
# The name of a kernel that multiplies by the experts' weights, or computes their gradient.
EXPERT_GEMM = re.compile(r"jmoe_\w*_(?:gemm|wgrad)_\w*")


class Launch(NamedTuple):
    """One kernel launch.

    Attributes:
      name: The name of its instruction.
      scope: Its `op_name`, which holds the named scopes around it and a Pallas kernel's name.
      read, written: Its bytes. For an expert GEMM these are whole arrays, of which it skips the
        unused experts and tiles.
      is_expert_gemm: Whether it is a kernel whose name matches `EXPERT_GEMM`.
      gathers: Whether it is a fusion with a gather in it, or the broadcast that XLA makes of a
        gather from one row.
    """

    name: str
    scope: str
    read: float
    written: float
    is_expert_gemm: bool
    gathers: bool = False


class _Instruction(NamedTuple):
    opcode: str
    operands: list[str]
    attributes: str
    num_elements: int  # Of the first array of the result.
    num_bytes: float  # Of all arrays of the result.


_Computation = dict[str, _Instruction]  # By name, with operands before their users.


def launches(hlo: str) -> list[Launch]:
    """Returns the launches of the optimized HLO that `Compiled.as_text` gives, in order."""
    computations, found = _parse(hlo), []
    entry = computations["ENTRY"]
    for name, (opcode, operands, attributes, _, written) in entry.items():
        if opcode in ("while", "conditional", "call"):
            raise ValueError(
                f"the launches in {name} depend on the data, so they cannot be counted; "
                "`layer.explain` says whether the experts run in XLA's loop"
            )
        if opcode in _NO_LAUNCH or opcode.endswith("-done") or '"AllocateBuffer"' in attributes:
            continue
        read, body = sum(entry[operand].num_bytes for operand in set(operands)), {}
        if opcode == "fusion":
            body = computations[re.findall(r"calls=%([\w.-]+)", attributes)[0]]
            read, written = _fusion_bytes(body)
        scope = "".join(re.findall(r'op_name="([^"]*)"', attributes))
        is_expert_gemm = opcode == "custom-call" and bool(EXPERT_GEMM.search(scope))
        gathers = scope.endswith("/gather") or any(
            each.opcode == "gather" for each in body.values()
        )
        found.append(Launch(name, scope, read, written, is_expert_gemm, gathers))
    return found


def _parse(hlo: str) -> dict[str, _Computation]:
    computations: dict[str, _Computation] = {}
    for line in hlo.splitlines():
        if header := re.fullmatch(r"(?:(ENTRY) )?%(\S+) \(.*\{", line):
            computation = computations[header[1] or header[2]] = {}
        elif parts := re.match(r" +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)", line):
            name, result, opcode, operands, attributes = parts.groups()
            arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", result)
            counts = [math.prod(map(int, re.findall(r"\d+", dims))) for _, dims in arrays]
            bits = sum(n * int(width or 8) for n, (width, _) in zip(counts, arrays, strict=True))
            names = re.findall(r"%([\w.-]+)", operands)
            first = counts[0] if counts else 0
            computation[name] = _Instruction(opcode, names, attributes, first, bits / 8)
    return computations


def _fusion_bytes(body: _Computation) -> tuple[float, float]:
    """Returns the bytes read and written, by following the share of each value that is used."""
    root_name, root = list(body.items())[-1]
    used = collections.defaultdict(float, {root_name: 1.0})
    gathered: dict[str, float] = collections.defaultdict(float)  # In multiples of the value's size.
    read = 0.0
    for name, instruction in reversed(body.items()):
        share = min(used[name], 1)
        if instruction.opcode == "parameter":
            misses_l2 = instruction.num_bytes > _L2_BYTES
            read += instruction.num_bytes * max(share, gathered[name] * misses_l2)
        for position, operand in enumerate(instruction.operands):
            part, times = share, 0.0
            if position == 0 and instruction.opcode in ("gather", "slice", "dynamic-slice"):
                part *= instruction.num_elements / max(body[operand].num_elements, 1)
                times = part if instruction.opcode == "gather" else 0
            used[operand] += part
            gathered[operand] = max(gathered[operand], gathered[name], times)
    if (position := _UPDATE_OPERAND.get(root.opcode)) is None:
        return read, root.num_bytes
    updates = body[root.operands[position]]
    return max(read - root.num_bytes, 0), min(updates.num_bytes, root.num_bytes)
