"""Targets, written for either TVM, as one canonical description."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from .errors import TunerError, one_line, suggest
from .hardware import Processor, canonical_arch, this_machine, this_processor

_EXAMPLE = 'write one like "llvm -mcpu=skylake-avx512", or leave it out for this CPU'
_LISTS = ("mattr", "keys", "libs", "cl-opt")
_NAMES = ("mcpu", "model", "device", "arch")  # text, even when made of digits
_DEFAULT_CUDA_ARCH = "sm_75"  # the oldest that CUDA 13 compiles for

# Instruction sets that generated code may use: LLVM's name, and Linux's.
_FLAGS = {
    **{name: name for name in ("ssse3", "sse4a", "avx", "avx2", "fma", "fma4", "xop", "f16c")},
    **{name: name for name in ("bmi2", "avx512f", "avx512bw", "avx512dq", "avx512vl")},
    **{f"avx512{name}": f"avx512_{name}" for name in ("vnni", "bf16", "fp16", "vbmi2")},
    **{"sse4.1": "sse4_1", "sse4.2": "sse4_2", "avx512vbmi": "avx512vbmi", "avxvnni": "avx_vnni"},
    **{"dotprod": "asimddp", "fullfp16": "asimdhp", "i8mm": "i8mm", "sve": "sve", "sve2": "sve2"},
    "bf16": "bf16",
}
# LLVM may use these too where a CPU's name implies them. They gain our code nothing, so a library
# goes without, and its list of instruction sets is complete.
_UNLISTED = """
    bmi lzcnt movbe popcnt tbm adx gfni pclmul vaes vpclmulqdq prfchw avx512cd avx512bitalg
    avx512ifma avx512vpopcntdq avxifma avxneconvert avxvnniint8 avxvnniint16 avx10.1 avx10.2
    egpr ndd nf ccmp cf zu push2pop2 ppx complxnum fp16fml sha3 rdm fptoint mops cssc sme
""".split()  # noqa: SIM905
# The dot-product instructions that come with each of Linux's flags, by a vector's lanes.
_DOTS = {
    4: {"asimddp": "sdot", "bf16": "bfdot"},
    8: {"avx2": "pmaddwd", "avx_vnni": "vpdpbusd"},
    16: {"avx512bw": "pmaddwd", "avx512_vnni": "vpdpbusd", "avx512_bf16": "vdpbf16ps"},
}


@dataclass(frozen=True)
class TargetInfo:
    text: str  # JSON, which both TVMs read
    kind: str  # "llvm" or "cuda"
    arch: str  # "x86_64", "aarch64" or, for CUDA, the likes of "sm_80"
    lanes: int  # float32 numbers in a vector register
    registers: int
    native: bool  # whether this machine can run the target's code
    flags: str = ""  # the instruction sets that it may use, as Linux lists them

    @property
    def options(self) -> dict[str, Any]:
        return json.loads(self.text)

    @property
    def widens_halves(self) -> bool:
        return self.arch == "aarch64" or "f16c" in self.flags.split()

    @property
    def dots(self) -> tuple[str, ...]:
        """The dot-product instructions that it has for whole vectors."""
        if self.lanes == 4 and self.arch != "aarch64":
            return ("pmaddwd",) if self.arch == "x86_64" else ()
        return tuple(dot for flag, dot in _DOTS[self.lanes].items() if flag in self.flags.split())

    def __str__(self) -> str:
        return option_string(self.text)


def option_string(text: str) -> str:
    """A target's JSON as the likes of "llvm -mcpu=znver3", unless it is nested."""
    options = json.loads(text)
    if not isinstance(options, dict) or "kind" not in options or "host" in options:
        return text
    words = [str(options.pop("kind"))]
    for name, value in options.items():
        words.append(f"-{name}={','.join(map(str, value)) if isinstance(value, list) else value}")
    return shlex.join(words)


def kind_of(text: str) -> str:
    """Either "llvm" or "cuda", for a target's JSON or its option string."""
    return "cuda" if re.match(r'cuda\b|\{.*"kind": "cuda"', text) else "llvm"


def describe(spec: Any, api: Any, gpu_arch: Callable[[], str | None] = str) -> TargetInfo:
    """Resolve a user's target, or a Processor's. `api` is the installed `tvm.target` package."""
    if isinstance(spec, TargetInfo):
        spec = spec.text
    try:
        options = _options(this_processor() if spec is None else spec, api)
        if options.get("kind") == "cuda":
            options.setdefault("arch", gpu_arch() or _DEFAULT_CUDA_ARCH)
        options = _canonical(options, api)
    except TunerError:
        raise
    except Exception as error:  # TVM raises a different type for each mistake
        raise TunerError(f"bad target {spec!r}: {one_line(error)[:200]}; {_EXAMPLE}") from error
    text = json.dumps(options, sort_keys=True)
    if options["kind"] == "cuda":
        if not re.fullmatch(r"sm_[0-9]{2,3}[a-z]?", options["arch"]):
            raise TunerError(f"unknown CUDA arch {options['arch']!r}; write one like sm_80")
        return TargetInfo(
            text, "cuda", options["arch"], 4, 64, _runs_on(options["arch"], gpu_arch())
        )
    arch = _checked_arch(options, api)
    features = _features(options, api)
    if arch != "x86_64":
        lanes = 4
        registers = 32 if arch == "aarch64" else 16
    elif "avx512f" in features:
        lanes = 16
        registers = 32
    else:
        lanes = 8 if "avx" in features else 4
        registers = 16
    used = features & set(_FLAGS)
    native = arch == this_machine().arch and used <= _present(this_processor(), api)
    flags = " ".join(sorted(_FLAGS[name] for name in used))
    return TargetInfo(text, "llvm", arch, lanes, registers, native, flags)


@cache
def checkable(info: TargetInfo, api: Any) -> TargetInfo:
    """The target with no instruction sets beyond its `flags`, for which a library tests the CPU."""
    options = info.options
    unlisted = sorted(_features(options, api).intersection(_UNLISTED))
    if unlisted:
        options["mattr"] = [*options.get("mattr", ()), *(f"-{name}" for name in unlisted)]
    return replace(info, text=json.dumps(options, sort_keys=True))


def _runs_on(arch: str, gpu: str | None) -> bool:
    """Machine code runs on the later GPUs of its generation, but that of sm_90a on sm_90 only."""
    if not gpu or arch.endswith("a"):
        return arch[:-1] == gpu
    arch = arch.removesuffix("f")
    return arch[:-1] == gpu[:-1] and arch <= gpu


def _options(spec: Any, api: Any) -> dict[str, Any]:
    if isinstance(spec, Processor):
        return _options_for(spec, api)
    if isinstance(spec, api.Target):
        return _plain(spec.export())
    if isinstance(spec, Mapping):
        return dict(spec)
    if not isinstance(spec, str) or not spec.strip():
        raise TunerError(f"{spec!r} is not a target; {_EXAMPLE}")
    if spec.lstrip().startswith("{"):
        return json.loads(spec)
    kind, *words = shlex.split(spec)
    is_tag = "/" in kind  # such as raspberry-pi/4b-aarch64
    options = _plain(api.Target(kind).export()) if is_tag else {"kind": kind}
    while words:
        name, equals, value = words.pop(0).lstrip("-").partition("=")
        if not equals and words and not words[0].startswith("-"):
            value = words.pop(0)
        options[name] = _value(name, value)
    return options


def _value(name: str, text: str) -> Any:
    if name in _LISTS:
        return text.split(",")
    if text.lower() in ("", "true", "false") and name not in _NAMES:
        return text.lower() != "false"
    return int(text) if text.isdecimal() and name not in _NAMES else text


def _plain(value: Any) -> Any:
    """TVM's containers and boxed numbers as Python's."""
    if hasattr(value, "items"):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, str):
        return str(value)
    if hasattr(value, "__len__"):
        return [_plain(item) for item in value]
    return getattr(value, "value", value)


def _canonical(options: dict[str, Any], api: Any) -> dict[str, Any]:
    """The options, checked by TVM, without those that it would fill in by itself."""
    kind = options.get("kind")
    if kind not in ("llvm", "cuda"):
        raise TunerError(f"the target kind {kind!r} is not llvm or cuda; {_EXAMPLE}")
    options = {k: v for k, v in options.items() if k != "tag" and not k.startswith("feature.")}
    host = options.pop("host", None)
    if options.get("mcpu") == "native":
        options.update(_options_for(this_processor(), api))
    core = {name: options[name] for name in ("kind", "mtriple", "mcpu", "arch") if name in options}
    defaults = _plain(api.Target(core).export())
    given = _plain(api.Target(options).export())
    result = {k: given[k] for k in options if k in core or given.get(k) != defaults.get(k)}
    triples = f"{result.get('mtriple')} {api.codegen.llvm_get_system_triple()}"
    if re.fullmatch(r"(x86_64-(\w+-)?linux-gnu ?){2}", triples):
        del result["mtriple"]  # TVM adds the host's, and the two TVMs spell it differently
    if host and kind == "cuda":
        result["host"] = _canonical(_options(host, api), api)
    return result


def _checked_arch(options: dict[str, Any], api: Any) -> str:
    arch = canonical_arch(options.get("mtriple", this_machine().arch).split("-")[0])
    known = [str(name) for name in api.codegen.llvm_get_targets()]
    if re.sub(r"^(arm|thumb)v.*", r"\1", arch) not in known:
        raise TunerError(
            f"this TVM has no code generator for {arch!r}; use a triple such as aarch64-linux-gnu"
        )
    if "mcpu" in options:
        generic = api.Target({k: v for k, v in options.items() if k in ("kind", "mtriple")})
        cpus = [str(name) for name in api.codegen.llvm_get_cpu_archlist(generic)]
        if options["mcpu"] not in [*cpus, "generic"]:
            cure = suggest(options["mcpu"], cpus) or "; for another architecture add -mtriple"
            raise TunerError(f"LLVM knows no {arch} CPU called {options['mcpu']!r}{cure}")
    for attribute in options.get("mattr", ()):
        if not attribute.startswith(("+", "-")):
            raise TunerError(f"-mattr needs a sign before each feature, as in +{attribute}")
    return arch


def _features(options: dict[str, Any], api: Any) -> set[str]:
    return {str(name) for name in api.codegen.llvm_get_cpu_features(api.Target(options))}


def _named(processor: Processor, api: Any) -> dict[str, Any]:
    """The target that LLVM has for such a CPU, which may be a board's."""
    arch = processor.machine.arch
    if processor.machine.same_design(this_machine()):
        mcpu = api.codegen.llvm_get_system_cpu()
        triple = api.codegen.llvm_get_system_triple()
    else:
        mcpu = "x86-64" if arch == "x86_64" else "generic"
        triple = f"{arch}-linux-gnu"
    mcpu = processor.machine.arm_design.lower() or mcpu  # LLVM may have seen another core
    options = {"kind": "llvm", "mcpu": str(mcpu), "mtriple": str(triple)}
    if arch == this_machine().arch == "x86_64":  # TVM picks its ARM schedules by the triple
        del options["mtriple"]
    return options


def _present(processor: Processor, api: Any) -> set[str]:
    if processor.flags:
        return {name for name, flag in _FLAGS.items() if flag in processor.flags}
    return _features(_named(processor, api), api) & set(_FLAGS)


def _usable(listed: set[str], options: dict[str, Any], api: Any) -> set[str]:
    """Those whose prerequisites are listed too. A VM on Apple's M4 lists sve2, but no sve."""
    added = [f"+{name}" for name in sorted(listed)]
    implied = _features({**options, "mattr": added}, api) & set(_FLAGS)
    removed = [f"-{name}" for name in sorted(implied - listed)]
    return listed & _features({**options, "mattr": added + removed}, api)


def _options_for(processor: Processor, api: Any) -> dict[str, Any]:
    """A hypervisor may hide some of a CPU's features, and LLVM may not know its name."""
    options = _named(processor, api)
    named = _features(options, api) & set(_FLAGS)
    present = _usable(_present(processor, api), options, api)
    changes = [f"+{name}" for name in sorted(present - named)]
    changes += [f"-{name}" for name in sorted(named - present)]
    if processor.machine.arch == "aarch64":
        changes.insert(0, "+neon")
    return {**options, "mattr": changes} if changes else options
