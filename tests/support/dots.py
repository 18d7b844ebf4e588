"""Running dot-product instructions that this CPU lacks, as plain arithmetic on the same lanes."""

from dataclasses import replace

from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.kernels.emit import dots
from tvm_graph_tuner_ext.kernels.families import FAMILIES


def widened(count, data, weight):
    """The same sums from plain arithmetic. `data` and `weight` are like "sext i16"."""

    def body(lanes):
        total = f"<{lanes} x i32>"
        lines = []
        for i in range(count):
            places = ", ".join(f"i32 {lane * count + i}" for lane in range(lanes))
            for x, (extend, element) in zip("aw", map(str.split, (data, weight))):
                narrow = f"<{lanes * count} x {element}>"
                lines += [
                    f"%{x}_{i} = shufflevector {narrow} %{x}, {narrow} poison, "
                    f"<{lanes} x i32> <{places}>",
                    f"%{x}{i} = {extend} <{lanes} x {element}> %{x}_{i} to {total}",
                ]
            before = f"%s{i or ''}"
            after = f"%s{i + 1}" if i + 1 < count else "%r"
            lines += [f"%p{i} = mul {total} %a{i}, %w{i}"]
            lines += [f"{after} = add {total} {before}, %p{i}"]
        return "\n".join(lines)

    return body


def _short_sums(lanes):
    """As pmaddubsw, added to sums of 16 bits."""
    shorts = f"<{2 * lanes} x i16>"
    narrow = f"<{4 * lanes} x i8>"
    lines = [f"%t0 = bitcast <{lanes} x i32> %s to {shorts}"]
    for i in range(2):
        places = ", ".join(f"i32 {place}" for place in range(i, 4 * lanes, 2))
        for x, extend in ("a", "zext"), ("w", "sext"):
            lines += [
                f"%{x}_{i} = shufflevector {narrow} %{x}, {narrow} poison, "
                f"<{2 * lanes} x i32> <{places}>",
                f"%{x}{i} = {extend} <{2 * lanes} x i8> %{x}_{i} to {shorts}",
            ]
        lines += [f"%p{i} = mul {shorts} %a{i}, %w{i}", f"%t{i + 1} = add {shorts} %t{i}, %p{i}"]
    return "\n".join([*lines, f"%r = bitcast {shorts} %t2 to <{lanes} x i32>"])


def _pairs(lanes):
    """A bfloat16 is the high half of a float32."""
    words = f"<{lanes} x i32>"
    floats = f"<{lanes} x float>"
    lines = []
    for half, keep in enumerate(
        ["shl {} %{}32, splat (i32 16)", "and {} %{}32, splat (i32 -65536)"]
    ):
        for x in "aw":
            lines += [f"%{x}_{half} = {keep.format(words, x)}"]
            lines += [f"%{x}{half} = bitcast {words} %{x}_{half} to {floats}"]
        lines += [f"%p{half} = fmul {floats} %a{half}, %w{half}"]
    return "\n".join([*lines, f"%t = fadd {floats} %s, %p1", f"%r = fadd {floats} %t, %p0"])


STAND_INS = {
    "vpdpbusd": widened(4, "zext i8", "sext i8"),
    "pmaddubsw": _short_sums,
    "sdot": widened(4, "sext i8", "sext i8"),
    "pmaddwd": widened(2, "sext i16", "sext i16"),
    "vdpbf16ps": _pairs,
    "bfdot": _pairs,
}


def _rounding(count):
    """With no instruction for it, LLVM calls a library."""
    words = f"<{count} x i32>"
    return f"""
        %b = bitcast <{count} x float> %x to {words}
        %high = lshr {words} %b, splat (i32 16)
        %odd = and {words} %high, splat (i32 1)
        %half = add {words} %odd, splat (i32 32767)
        %up = add {words} %b, %half
        %top = lshr {words} %up, splat (i32 16)
        %short = trunc {words} %top to <{count} x i16>
        %h = bitcast <{count} x i16> %short to <{count} x bfloat>"""


def stand_in(monkeypatch, lanes):
    """The real instructions stay wherever this CPU has them for vectors of that many lanes."""
    host = load_toolchain().target(None)
    if not {"vdpbf16ps", "bfdot"}.intersection(host.dots):
        monkeypatch.setattr(dots, "rounding", _rounding)
    for family in FAMILIES.values():
        dot = family.dot
        if (
            dot
            and not dot.anywhere
            and (lanes != host.lanes or (dot.comes_with or dot.name) not in host.dots)
        ):
            monkeypatch.setattr(family, "dot", replace(dot, body=STAND_INS[dot.name]))
            if dot.in_pairs:
                adding = replace(dots._PMADDWD, body=STAND_INS["pmaddwd"])
                monkeypatch.setattr(dots, "_PMADDWD", adding)
