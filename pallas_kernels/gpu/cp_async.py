"""`cp.async`, by which each thread copies pieces of 16 bytes from global to shared memory.

Pallas offers it only before Hopper, and there it can neither gather rows nor stop at an array's
edge. So the instruction is inline PTX. These functions are for `plgpu.inline_mgpu`.
"""

from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm

# Copies piece $2 of the array at $0 to piece $3 of the buffer at $1. Piece -1 reads as zeros.
_COPY = """{
.reg .pred exists; .reg .b32 size, piece, to; .reg .b64 from;
setp.ge.s32 exists, $2, 0;
selp.b32 size, 16, 0, exists;
max.s32 piece, $2, 0;
mad.wide.u32 from, piece, 16, $0;
cvta.to.global.u64 from, from;
mad.lo.u32 to, $3, 16, $1;
cp.async.cg.shared.global [to], [from], 16, size;
}"""


def copy_pieces(_: object, source: Any, buffer: Any, origins: Any, places: Any) -> None:
    """Starts to copy the pieces `origins` of `source` to the pieces `places` of `buffer`.

    Both are int32 arrays in one layout, which count from the first byte. An origin of -1 is zeros.
    """
    bases = [
        llvm.ptrtoint(ir.IntegerType.get_signless(bits), mgpu.utils.memref_ptr(ref))
        for ref, bits in ((source, 64), (buffer, 32))
    ]
    void = ir.Type.parse("!llvm.void")
    for pair in zip(origins.registers.flat, places.registers.flat, strict=True):
        for i in range(origins.layout.vector_length):
            index = mgpu.c(i, ir.IntegerType.get_signless(32))
            pieces = [llvm.extractelement(register, index) for register in pair]
            llvm.inline_asm(void, [*bases, *pieces], _COPY, "l,r,r,r", has_side_effects=True)


def commit_group(_: object) -> None:
    """Closes a group, of the copies that this thread has started since it closed the last."""
    nvvm.cp_async_commit_group()
