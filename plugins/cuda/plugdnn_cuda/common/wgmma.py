"""wgmma as a CUDA function. PTX names every register and type, so it is generated."""


def wgmma_function(
    name: str, columns: int, a: str, b: str, a_in_registers: bool = False, transposed: bool = False
) -> str:
    """name(sums, a, b, accumulate), for factors of these PTX types and 32 bytes of the sum.

    A factor in shared memory is its descriptor. Only 16-bit ones can be `transposed` there.
    """
    count, is_integer = columns // 2, a in ("s8", "u8")
    sums, constraint = ("s32", "r") if is_integer else ("f32", "f")
    terms = {"tf32": 8, "f16": 16, "bf16": 16}.get(a, 32)
    options = "" if is_integer else ", 1, 1"
    options += f", {int(transposed)}" * (2 - a_in_registers) if terms == 16 else ""
    parameter, rows, operand = "u64 a", f"%{count + 2}", '"l"(a)'
    if a_in_registers:
        parameter, rows, operand = "const int* a", places(count + 2, 4), operands("r", "a", 4)
    shape = f"m64n{columns}k{terms}.{sums}.{a}.{b}"
    return (
        f"inline void {name}({'int' if is_integer else 'float'} (&d)[{count}], {parameter}, "
        "u64 b, bool accumulate) {\n"
        f'  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 1}, 0;"\n'
        f'    "wgmma.mma_async.sync.aligned.{shape} {places(0, count)},"\n'
        f'    "{rows}, %{count}, p{options}; }}"\n'
        f"    : {operands('+' + constraint, 'd', count)}\n"
        f'    : "l"(b), "r"(int(accumulate)), {operand});\n}}\n'
    )


def places(first: int, count: int) -> str:
    """A PTX vector of an asm statement's operands."""
    return "{" + ", ".join(f"%{i}" for i in range(first, first + count)) + "}"


def operands(constraint: str, array: str, count: int) -> str:
    return ", ".join(f'"{constraint}"({array}[{i}])' for i in range(count))
