"""Writes the inline PTX of a `wgmma` shape, whose list of up to 128 registers no C++ template can spell."""

import re


def wgmma_source(name: str, shape: str) -> str:
    """C++ for `name(d, a, b, accumulate = true)`, which starts `d = a b^T`, or adds it to `d`.

    `shape` is the instruction's suffix, such as "m64n128k32.s32.s8.s8". `b` is a shared-memory descriptor, and `a` is
    one too or four registers. For 16-bit floats, `name<true>` reads `b` with N as its contiguous axis.
    """
    match = re.fullmatch(r"m64n(\d+)k\d+\.(s32|f32)\.(\w+)\..+", shape)
    if match is None:
        raise ValueError(f"{shape!r} is no wgmma shape with 32-bit accumulators")
    count, is_float, is_half = int(match[1]) // 2, match[2] == "f32", match[3] in ("f16", "bf16")
    element, constraint = ("float", "+f") if is_float else ("int", "+r")
    accumulators = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"{constraint}"(d[{i}])' for i in range(count))
    b, accumulate, transpose_b, *a = (f"%{count + i}" for i in range(7))

    def overload(parameter: str, operand: str, inputs: str, transposes: str) -> str:
        tail = (", 1, 1" if is_float else "") + (transposes if is_half else "")
        return f"""template <bool TRANSPOSE_B = false>
__device__ __forceinline__ void {name}({element} (&d)[{count}], {parameter}, u64 b, bool accumulate = true) {{
  asm volatile("{{.reg .pred p; setp.ne.b32 p, {accumulate}, 0;"
               "wgmma.mma_async.sync.aligned.{shape} {{{accumulators}}}, {operand}, {b}, p{tail};}}"
               : {outputs} : "l"(b), "r"(int(accumulate)), "n"(int(TRANSPOSE_B)), {inputs});
}}
"""

    registers = ", ".join(f'"r"(a[{i}])' for i in range(4))
    return overload("u64 a", a[0], '"l"(a)', f", 0, {transpose_b}") + overload(
        "const u32 (&a)[4]", "{" + ", ".join(a) + "}", registers, f", {transpose_b}"
    )
