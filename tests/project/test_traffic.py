"""The rules by which `benchmarks.gpu.traffic` counts launches and bytes, on a small program."""

import pytest

from benchmarks.gpu import hlo
from benchmarks.gpu.case import Case, usual_cases

PROGRAM = """
%take (table: bf16[ROWS,1000], ids: s32[200000]) -> bf16[200000,1000] {
  %table = bf16[ROWS,1000]{1,0} parameter(0)
  %ids = s32[200000]{0} parameter(1)
  ROOT %rows = bf16[200000,1000]{1,0} gather(%table, %ids), offset_dims={1}
}

%patch (whole: f32[100], source: f32[50], at: s32[]) -> f32[100] {
  %whole = f32[100]{0} parameter(0)
  %source = f32[50]{0} parameter(1)
  %at = s32[] parameter(2)
  %part = f32[10]{0} slice(%source), slice={[0:10]}
  ROOT %patched = f32[100]{0} dynamic-update-slice(%whole, %part, %at)
}

ENTRY %main (x: bf16[ROWS,1000], i: s32[200000], a: f32[100], b: f32[50]) -> f32[100] {
  %x = bf16[ROWS,1000]{1,0} parameter(0)
  %i = s32[200000]{0} parameter(1)
  %a = f32[100]{0} parameter(2)
  %b = f32[50]{0} parameter(3)
  %zero = s32[] constant(0)
  %gather = bf16[200000,1000] fusion(%x, %i), calls=%take, metadata={op_name="jmoe_a_gemm_"}
  %gemm = f32[8]{0} custom-call(%gather), metadata={op_name="jit(f)/jmoe_fp8_gemm_m128/call"}
  %both = (f8e4m3fn[8]{0}, pred[3]{0}) custom-call(%a, %a), metadata={op_name="jmoe_quantize_rows"}
  ROOT %update = f32[100]{0} fusion(%a, %b, %zero), kind=kLoop, calls=%patch
}
"""


@pytest.mark.parametrize(("rows", "gather_reads"), [(1000, 2e6), (100_000, 400e6)])
def test_launches_and_their_bytes(rows, gather_reads):
    gather, gemm, both, update = hlo.launches(PROGRAM.replace("ROWS", str(rows)))
    assert (gather.read, gather.written) == (gather_reads + 800_000, 400e6)
    assert (both.read, both.written) == (400, 11)
    assert (update.read, update.written) == (44, 40)
    assert [each for each in (gather, gemm, both, update) if each.is_expert_gemm] == [gemm]
    assert [each for each in (gather, gemm, both, update) if each.gathers] == [gather]


def test_a_loop_is_not_counted_as_one_launch():
    with pytest.raises(ValueError, match="cannot be counted"):
        hlo.launches(PROGRAM.replace("ROWS", "1").replace("custom-call(%gather)", "while(%gather)"))


def test_names_of_cases():
    assert [Case.parse(str(case)) for case in usual_cases("gpt_oss")] == usual_cases("gpt_oss")
    with pytest.raises(ValueError, match="as in qwen3-train-8192-bf16"):
        Case.parse("qwen3-train-0-bf16")
    with pytest.raises(ValueError, match="fp9"):
        Case.parse("qwen3-train-8-fp9")
