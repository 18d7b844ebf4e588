"""Weights that stay in 4, 8 or 16 bits, and decoders with a cache."""

import random
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

import tvm_graph_tuner_ext as gt
from tests.both.test_c_api import ARM, run_example
from tests.support import onnx_nets, qemu
from tests.support.checks import assert_close, run_built
from tests.support.dots import stand_in
from tests.support.kernel_digests import CPUS, over_a_cache
from tests.support.kernel_reference import example
from tests.support.kernel_runs import run_guarded
from tests.support.workloads import codes_for
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.graph.ops import OPS
from tvm_graph_tuner_ext.graph.ops.quantized import WIDEN
from tvm_graph_tuner_ext.graph.sizes import Symbol
from tvm_graph_tuner_ext.graph.workloads import MATRIX, Storage, Workload
from tvm_graph_tuner_ext.kernels.arguments import packing_of
from tvm_graph_tuner_ext.kernels.families import FAMILIES
from tvm_graph_tuner_ext.kernels.space import neighbours, proposals
from tvm_graph_tuner_ext.kernels.spec import Kernel
from tvm_graph_tuner_ext.runtime.model import Library
from tvm_graph_tuner_ext.verify.mending import mend

RNG = np.random.default_rng(0)


def in_bytes(x, block):
    blocks = np.pad(x, [(0, 0), (0, -x.shape[1] % block)]).reshape(len(x), -1, block)
    largest = np.abs(blocks).max(2, keepdims=True)
    steps = np.rint(blocks * (127 / np.maximum(largest, 1e-35)))
    return (steps * (largest / 127)).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("name", "cpu"),
    [
        (name, cpu)
        for name in FAMILIES
        for cpu in CPUS
        if "blocks" in name and FAMILIES[name].runs_on(CPUS[cpu])
    ],
)
def test_a_kernel_on_blocks_matches_numpy(name, cpu, seed, monkeypatch):
    rng = random.Random(f"{name} {cpu} {seed}")
    family = FAMILIES[name]
    bits = min([4, 8][seed], family.dot.most_bits if family.dot else 8)
    storage = Storage(bits, rng.choice([16, 32, 48, 128]), rng.random() < 0.5, rounds=True)
    rows = Symbol("rows", (rng.choice([1, 300]),)).size if rng.random() < 0.7 else 11
    w = Workload(
        "dense", (rows, rng.choice([40, 96, 256])), rng.choice([5, 64, 100]), storage=storage
    )
    config = rng.choice(list(family.proposals(w, MATRIX, MATRIX, CPUS[cpu])))
    config = replace(config, knobs=tuple((dict(config.knobs) | {"group": 2}).items()))
    config = rng.choice([config, *neighbours(w, config, CPUS[cpu])])
    stand_in(monkeypatch, config["lanes"])
    parts = codes_for(w)
    weight = OPS[WIDEN].numpy(*parts, bits=bits, columns=w.shape[1])
    packed = packing_of(w, config).pack_codes(*parts)
    for count in [1, 2, 7, 41] if w.symbols else [rows]:
        x = np.random.default_rng(seed).normal(size=(count, w.shape[1])).astype("f")
        x[0, :32] = 0
        x[1:2, 3] = np.nan
        sizes = [np.array([count])] * len(w.symbols)
        y = run_guarded(Kernel(Task(w), config), [x, packed, *sizes], {"rows": count})
        right = (in_bytes(x, storage.block) if family.dot else x) @ weight.T
        np.testing.assert_allclose(y, right, 1e-4, 1e-4)


@pytest.mark.parametrize("block", [16, 32, 128])
def test_the_largest_codes_and_data_overflow_no_sum(block, monkeypatch):
    w = Workload("dense", (2, 256), 16, storage=Storage(4, block, rounds=True))
    config = next(iter(FAMILIES["blocks_pmaddubsw"].proposals(w, MATRIX, MATRIX, CPUS["avx2"])))
    stand_in(monkeypatch, config["lanes"])
    codes, *others = codes_for(w)
    parts = np.full_like(codes, 0xFF), *others
    x = np.float32([[1], [-1]]).repeat(256, 1)
    packed = packing_of(w, config).pack_codes(*parts)
    y = run_guarded(Kernel(Task(w), config), [x, packed], {})
    np.testing.assert_allclose(y, x @ OPS[WIDEN].numpy(*parts, bits=4, columns=256).T, 1e-4, 1e-4)


def test_data_is_rounded_only_where_the_file_allows_it():
    def families(rounds):
        w = Workload("dense", (1, 64), 64, storage=Storage(4, 32, rounds=rounds))
        return [config.kernel for config in proposals(w, MATRIX, MATRIX, CPUS["avx512"])]

    assert set(families(False)) == {"blocks"} and families(True)[0] == "blocks_vpdpbusd"


@pytest.mark.parametrize(("heads", "is_open"), [(3, False), (1, True), (3, True), (7, True)])
@pytest.mark.parametrize("cpu", CPUS)
def test_attention_in_place_matches_numpy(cpu, heads, is_open):
    w = over_a_cache(heads * Symbol("tokens", (1,)).size if is_open else heads)
    config = next(c for c in proposals(w, MATRIX, MATRIX, CPUS[cpu]))
    assert config.kernel == "attention_in_place"
    for keys, tokens in (1, 1), (4, 2), (17, 1), (50, 9), (64, 1), (131, 2):
        point = {"keys": keys, "tokens": tokens}
        arguments, right = example(Kernel(Task(w), config), RNG, point=point)
        y = run_guarded(Kernel(Task(w), config), arguments, point)
        np.testing.assert_allclose(y.ravel(), np.ravel(right), 1e-4, 1e-5)


@pytest.mark.parametrize(("queries", "keys"), [(1, 64), (6, 101)])
@pytest.mark.parametrize("cpu", CPUS)
def test_attention_in_place_takes_fixed_sizes(cpu, queries, keys):
    w = over_a_cache(queries, keys)
    config = next(c for c in proposals(w, MATRIX, MATRIX, CPUS[cpu]))
    assert config.kernel == "attention_in_place"
    arguments, right = example(Kernel(Task(w), config), RNG)
    y = run_guarded(Kernel(Task(w), config), arguments, {})
    np.testing.assert_allclose(y.ravel(), np.ravel(right), 1e-4, 1e-5)


def tuned(model, folder, **options):
    model.opset_import.add(domain="com.microsoft", version=1)
    model.ir_version = 10
    onnx.save(model, folder / "net.onnx")
    return gt.tune(folder / "net.onnx", budget=0, output=folder, **options)


def weight_bytes(folder):
    return Library(folder / "model.so").description["weights"][1]


def test_a_file_of_float16_does_not_grow(tmp_path):
    text = """g (float16[1, 16, 6, 6] x, int64[4] ids) => (float16[1, 256] y, float16[4, 64] rows) {
        c = Conv <strides = [2, 2]> (x, filters)  flat = Flatten (c)  m = MatMul (flat, w)
        y = Mul (m, third)  rows = Gather (table, ids) }"""
    shapes = dict(filters=(64, 16, 3, 3), w=(256, 256), table=(500, 64))
    weights = {name: RNG.normal(0, 0.1, shape).astype("float16") for name, shape in shapes.items()}
    weights["w"][0, :3] = 6e-8, 0, -3e-5  # the smallest have fewer digits
    plan = tuned(onnx_nets.from_text(text, third=np.float16(1 / 3), **weights), tmp_path)
    assert plan.check.error < 2e-3
    if load_toolchain().target().widens_halves:
        assert weight_bytes(tmp_path) < 1.05 * sum(x.nbytes for x in weights.values())
    arrays = dict(x=RNG.normal(size=(1, 16, 6, 6)).astype("float16"), ids=np.arange(4))
    built = plan.build(*gt.load_model(tmp_path / "net.onnx"))  # a module has float32 weights
    for ours, theirs in zip(gt.load(tmp_path)(arrays).values(), run_built(built, arrays)):
        np.testing.assert_allclose(ours, theirs, 2e-3, 1e-3)


def test_weights_that_are_dequantized_stay_narrow(tmp_path):
    text = """g (float[n, 256] x, int64[n] ids) => (a, b, rows) {
        four = DequantizeLinear <axis = 0, block_size = 32> (nibbles, scales)  a = MatMul (x, four)
        eight = DequantizeLinear <axis = 1> (bytes, columns, zeros)  b = MatMul (x, eight)
        table = DequantizeLinear <axis = 1, block_size = 32> (nibbles, others)
        rows = Gather (table, ids) }"""
    model = onnx_nets.from_text(
        text,
        21,
        scales=RNG.uniform(0.01, 0.1, (8, 256)),
        others=RNG.uniform(0.01, 0.1, (256, 8)),
        bytes=RNG.integers(0, 256, (256, 256), "uint8"),
        columns=RNG.uniform(0.001, 0.01, 256),
        zeros=RNG.integers(100, 150, 256, "uint8"),
    )
    nibbles = RNG.integers(0, 256, 256 * 128, "uint8").tobytes()
    model.graph.initializer.append(
        TensorProto(name="nibbles", data_type=TensorProto.INT4, dims=[256, 256], raw_data=nibbles)
    )
    plan = tuned(model, tmp_path)
    assert plan.check.error < 1e-5 and not plan.untuned
    assert [x.kernel.config.kernel for x in plan.layers if x.op == "nn.dense"] == ["blocks"] * 2
    assert weight_bytes(tmp_path) < 2.4 * 256 * 256
    assert gt.Plan.load(tmp_path / "plan.json").layers == plan.layers


def decoder(accuracy_level, cache="float", attributes="", scales=""):
    """One layer, as ONNX Runtime's model builder writes it."""
    text = f"""g (int64[batch, tokens] ids, int64[batch, total] mask,
        {cache}[batch, 2, past, width] key, {cache}[batch, 2, past, width] value)
        => (logits, new_key, new_value) <int64[1] one = {{1}}, int64 second = {{1}}> {{
        counts = ReduceSum <keepdims = 0> (mask, one)  less = Sub (counts, one)
        ends = Cast <to = 6> (less)
        sizes = Shape (mask)  size = Gather (sizes, second)  length = Cast <to = 6> (size)
        x = com.microsoft.GatherBlockQuantized <block_size = 32> (table, ids, table_scales)
        normed = SimplifiedLayerNormalization (x, gains)
        qkv = com.microsoft.MatMulNBits <K = 64, N = 128, block_size = 32,
            accuracy_level = {accuracy_level}> (normed, codes, scales)
        y, new_key, new_value = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2,
            do_rotary = 1{attributes}> (qkv, , , key, value, ends, length, cos, sin{scales})
        logits = com.microsoft.SkipSimplifiedLayerNormalization (x, y, gains) }}"""
    rng = np.random.default_rng(0)
    angles = np.outer(np.arange(300), 0.5 ** np.arange(8))
    return onnx_nets.from_text(
        text,
        table=rng.integers(0, 256, (50, 32), "uint8"),
        table_scales=rng.uniform(0.1, 0.2, (50, 2)),
        gains=rng.uniform(0.5, 1, 64),
        codes=rng.integers(0, 256, (128, 2, 16), "uint8"),
        scales=rng.uniform(0.01, 0.04, (128, 2)),
        cos=np.cos(angles),
        sin=np.sin(angles),
        **({"cache_scales": rng.uniform(0.2, 0.3, (1, 2, 1, 16))} if scales else {}),
    )


def feed(ids, total, key, value):
    return dict(ids=np.array([ids]), mask=np.ones((1, total), "int64"), key=key, value=value)


def test_a_decoder_is_one_library_and_keeps_its_cache_in_place(tmp_path):
    plan = tuned(decoder(0), tmp_path)
    assert plan.usual["tokens"] == (1, 64) and "width" not in plan.usual
    assert "attention_in_place" in {x.kernel.config.kernel for x in plan.layers if x.kernel}
    model = gt.load(tmp_path)
    assert model.caches == {"key": "new_key", "value": "new_value"}
    grown = [np.zeros((1, 2, 0, 16), "f")] * 2
    roomy = [np.full((1, 2, 24, 16), np.nan, "f") for _ in "kv"]
    total = 0
    for ids in [list(range(19)), [7], [8], [1, 2, 3]]:
        total += len(ids)
        right = onnx_nets.reference(str(tmp_path / "net.onnx"), feed(ids, total, *grown))
        outputs = list(model(feed(ids, total, *grown)).values())
        assert_close(outputs, right)
        logits, *caches = model.in_place(feed(ids, total, *roomy)).values()
        assert all(a is b for a, b in zip(caches, roomy))
        assert_close([logits, *(x[:, :, :total] for x in roomy)], right)
        grown = outputs[1:]
    for arrays, words in [
        (feed([1], 25, *roomy), r"'key' is \(1, 2, 24, 16\); give \(1, 2, 25, 16\) or more"),
        (feed([1], 5, roomy[0], roomy[0]), "two caches are one array"),
        (feed([1], 5, *[roomy[0].view(np.memmap)] * 2), "not a writable array in row-major order"),
        (feed([1], 5, *(x[:, :, :9] for x in roomy)), "not a writable array in row-major order"),
        (feed([1], 30, *roomy), "cannot take"),
        (feed([1, 2], 5, *roomy) | {"mask": np.eye(1, 5, dtype="int64")}, "outside its table"),
    ]:
        with pytest.raises(gt.TunerError, match=words):
            model.in_place(arrays)


def test_a_sliding_cache_keeps_its_length(tmp_path):
    net = decoder(0, attributes=", local_window_size = 4, sliding_window_cache = 1")
    assert tuned(net, tmp_path).check.error < 1e-4
    model = gt.load(tmp_path)
    assert model.caches == {"key": "new_key", "value": "new_value"}
    mend(net)
    for capacity in 4, 6:
        copied = [np.zeros((1, 2, capacity, 16), "f")] * 2
        kept = [np.full((1, 2, capacity, 16), np.nan, "f") for _ in "kv"]
        total = 0
        for count in 3, 1, 1, 1, 1, 9, 2, 1:
            total += count
            ids = list(range(total - count, total))
            right = onnx_nets.reference(net.SerializeToString(), feed(ids, total, *copied))
            outputs = list(model(feed(ids, total, *copied)).values())
            assert_close(outputs, right)
            assert_close([model.in_place(feed(ids, total, *kept))["logits"]], right[:1])
            copied = outputs[1:]


@pytest.mark.parametrize("dtype, bits", [("int8", 8), ("uint8", 4)])
def test_a_quantized_cache(dtype, bits, tmp_path):
    kinds = ', k_quant_type = "PER_CHANNEL", v_quant_type = "PER_CHANNEL"'
    scales = ", , , , cache_scales, cache_scales"
    tuned(decoder(0, dtype, f"{kinds}, kv_cache_bit_width = {bits}", scales), tmp_path)
    model = gt.load(tmp_path)
    caches = [np.zeros((1, 2, 0, 2 * bits), dtype)] * 2
    for ids, total in ([3, 1, 4, 1, 5], 5), ([9], 6), ([2, 6], 8):
        right = onnx_nets.reference(str(tmp_path / "net.onnx"), feed(ids, total, *caches))
        logits, *caches = model(feed(ids, total, *caches)).values()
        assert_close([logits], right[:1])
        np.testing.assert_array_equal(caches, right[1:])


def test_sparse_attention(tmp_path):
    text = """g (float[1, tokens, 128] qkv, float[1, 2, room, 16] key, float[1, 2, room, 16] value,
        int32[1, total] mask) => (y, new_key, new_value)
        <int32[2, 4] starts = {0, 1, 2, 4, 0, 1, 3, 5},
            int32[2, 5] columns = {0, 1, 0, 2, -1, 0, 0, 1, 1, 2}> {
        size = Size (mask)  length = Cast <to = 6> (size)
        one = Constant <value_ints = [1]> ()  ends = Reshape (length, one)
        y, new_key, new_value = com.microsoft.SparseAttention <num_heads = 4, kv_num_heads = 2,
            sparse_block_size = 16> (qkv, , , key, value, starts, columns, length, ends) }"""
    tuned(onnx_nets.from_text(text), tmp_path)
    model = gt.load(tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    ours, theirs = ({x: np.zeros((1, 2, 48, 16), "f") for x in ("key", "value")} for _ in "ab")
    for tokens, total in (40, 40), (1, 41):
        qkv = np.random.default_rng(total).normal(size=(1, tokens, 128)).astype("f")
        inputs = dict(qkv=qkv, mask=np.ones((1, total), "int32"))
        binding = session.io_binding()  # ONNX Runtime runs this op only in place
        binding.bind_output("y")
        for name, array in (inputs | theirs).items():
            binding.bind_cpu_input(name, array)
        for name, array in theirs.items():
            binding.bind_output(f"new_{name}", "cpu", 0, np.float32, array.shape, array.ctypes.data)
        session.run_with_iobinding(binding)
        outputs = list(model.in_place(inputs | ours).values())
        assert_close(outputs, [binding.copy_outputs_to_cpu()[0], *theirs.values()])


def test_experts_share_their_kernels(tmp_path):
    text = """g (float[tokens, 32] x, float[tokens, 5] scores) => (y) {
        y = com.microsoft.MoE <k = 2> (x, scores, first, , last) }"""
    rng = np.random.default_rng(0)
    weights = dict(first=rng.normal(size=(5, 48, 32)), last=rng.normal(size=(5, 32, 48)))
    assert tuned(onnx_nets.from_text(text, **weights), tmp_path).check.error < 1e-4
    symbols = Library(tmp_path / "model.so").description["symbols"]
    dense = [symbol for symbol in symbols if "dense" in symbol]
    assert (len(dense), len(set(dense))) == (10, 2)


def test_a_decoder_that_rounds_is_checked_layer_by_layer(tmp_path):
    plan = tuned(decoder(4), tmp_path)
    assert (plan.check.number_type, plan.check.layers, plan.untuned) == ("quantized", 1, False)


@qemu.needs_qemu
def test_a_decoder_on_arm(tmp_path):
    plan = tuned(decoder(4), tmp_path, target=f"{qemu.TARGET},+dotprod")
    assert "blocks_sdot" in {x.kernel.config.kernel for x in plan.layers if x.kernel}
    arrays = feed([3, 4], 21, *RNG.normal(size=(2, 1, 2, 19, 16)).astype("f"))
    outputs = run_example(tmp_path, arrays, qemu.COMPILER.replace("g++", "gcc"), ARM)
    for ours, theirs in zip(outputs, onnx_nets.reference(str(tmp_path / "net.onnx"), arrays)):
        np.testing.assert_allclose(ours, theirs, atol=0.02)
