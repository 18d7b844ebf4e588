"""The /proc and /sys of machines that we do not have, written from their specifications."""

from tvm_graph_tuner_ext.core.hardware import processor_of

_ARM = """BogoMIPS\t: 108.00
Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm asimddp{more}
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: {part}
CPU revision\t: 1"""
_A55, _A76 = (_ARM.format(part=part, more="") for part in ("0xd05", "0xd0b"))
_V1 = _ARM.format(part="0xd40", more=" sha3 sve svei8mm svebf16 i8mm bf16")
_APPLE = _ARM.format(part="0x000", more=" sve2 i8mm bf16 sme sme2").replace("0x41", "0x61")
_ZEN = """vendor_id\t: AuthenticAMD
cpu family\t: 25
model\t\t: 97
model name\t: AMD Ryzen 9 7950X3D
flags\t\t: fpu sse2 ssse3 fma sse4_1 sse4_2 avx f16c avx2 bmi2"""


def _files(cores, ending=""):
    """Each core is its lines in cpuinfo, its highest MHz, and its KB of cache at each level."""
    blocks = [f"processor\t: {n}\n{lines}\n\n" for n, (lines, *_) in enumerate(cores)]
    files = {"/proc/cpuinfo": "".join(blocks) + ending}
    for n, (_, megahertz, first, second, third) in enumerate(cores):
        folder = f"/sys/devices/system/cpu/cpu{n}"
        if megahertz:
            files[f"{folder}/cpufreq/cpuinfo_max_freq"] = str(1000 * megahertz)
        rows = (
            (1, "Data", first),
            (1, "Instruction", 16),
            (2, "Unified", second),
            (3, "Unified", third),
        )
        for index, (level, kind, size) in enumerate(rows):
            for name, text in ("level", level), ("type", kind), ("size", f"{size}K"):
                files[f"{folder}/cache/index{index}/{name}"] = str(text)
    return files


PI_5 = _files(4 * [(_A76, 2400, 64, 512, 2048)], "Revision\t: d04170\nModel\t\t: Raspberry Pi 5\n")
# Its two pairs of big cores seldom reach the same frequency.
RK3588 = _files(
    4 * [(_A55, 1800, 32, 128, 3072)] + [(_A76, f, 64, 512, 3072) for f in (2256, 2256, 2304, 2304)]
)
GRAVITON_3 = _files(16 * [(_V1, None, 64, 1024, 32768)])
APPLE_VM = _files(4 * [(_APPLE, None, 128, 16384, 16384)])
RYZEN = _files(2 * [(_ZEN, 5250, 32, 1024, 98304)] + 2 * [(_ZEN, 5750, 32, 1024, 32768)])


def without(files, word):
    return {path: text for path, text in files.items() if word not in path}


def processor(files, allowed, arch="aarch64"):
    return processor_of(lambda path: files.get(path, ""), arch, allowed)


# The files of a process in a control group, and the cores that they allow it.
QUOTAS = {
    "none": ({"/proc/self/cgroup": "0::/a", "/sys/fs/cgroup/a/cpu.max": "max 100000"}, None),
    "container": ({"/proc/self/cgroup": "0::/", "/sys/fs/cgroup/cpu.max": "150000 100000"}, 2),
    "nested": (
        {
            "/proc/self/cgroup": "0::/pod/box/task",
            "/sys/fs/cgroup/pod/cpu.max": "50000 100000",
            "/sys/fs/cgroup/pod/box/cpu.max": "300000 100000",
        },
        1,
    ),
    "version 1": (
        {
            "/proc/self/cgroup": "5:memory:/other\n4:cpu,cpuacct:/docker/1f",
            "/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000",
            "/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
        1,
    ),
    "version 1 with none": (
        {
            "/proc/self/cgroup": "4:cpu:/",
            "/sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
            "/sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
        None,
    ),
}
