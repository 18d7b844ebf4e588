"""What exporters write for today's models runs in our kernels, with ONNX Runtime's numbers."""

import re
from collections import Counter

import numpy as np
import onnx
import pytest

import tvm_graph_tuner_ext as gt
from tests.support.onnx_checks import against_onnx_runtime
from tvm_graph_tuner_ext.backends.reading import read_graph, read_network
from tvm_graph_tuner_ext.planning.anchors import with_kernels
from tvm_graph_tuner_ext.planning.network import Network
from tvm_graph_tuner_ext.rewrites import simplify

# Two sequences of 34 tokens in 4 heads of 16, an image, and a line.
INPUTS = """float[2,34,64] x, float[2,34,64] k, float[2,34,64] v, float[2,34,192] qkv,
    bool[2,1,1,34] seen, float[2,16,12,14] image, float[1,16,300] line, int64[2,34] ids"""
HEADS = """
    q4 = Reshape(x, <2,34,4,16>)  k4 = Reshape(k, <2,34,4,16>)  v4 = Reshape(v, <2,34,4,16>)
    Q = Transpose<perm=[0,2,1,3]>(q4)  K = Transpose<perm=[0,2,1,3]>(k4)
    V = Transpose<perm=[0,2,1,3]>(v4)  KT = Transpose<perm=[0,2,3,1]>(k4)"""
MERGED = "o = MatMul(p, V)  t = Transpose<perm=[0,2,1,3]>(o)  y = Reshape(t, <2,34,64>)"
DENSE = "m = MatMul(x, {64,64})  h = Add(m, {64})"
CENTRED = "m = ReduceMean(x, <-1>)  c = Sub(x, m)"

# Each form, and all that may run for it: kernels, with the steps of their epilogues or scores.
FORMS = {
    "scaled after": (
        f"{HEADS} s = MatMul(Q, KT)  z = Div(s, 4.0)  p = Softmax(z)  {MERGED}",
        ["attention"],
    ),
    "scaled before, with a guard and a bias": (
        f"""{HEADS} a = Mul(Q, {{1}})  b = Mul(KT, 0.5)  s = MatMul(a, b)  z = Add(s, {{4,34,34}})
        w = Softmax(z)  n = IsNaN(w)  zero = Reshape(0.0, <1>)  p = Where(n, zero, w)  {MERGED}""",
        ["attention add"],
    ),
    "packed, with a boolean mask": (
        f"""r = Reshape(qkv, <2,34,3,4,16>)  u = Transpose<perm=[2,0,3,1,4]>(r)
        q5, k5, v5 = Split<num_outputs=3>(u)  Q = Squeeze(q5, <0>)  K = Squeeze(k5, <0>)
        V = Squeeze(v5, <0>)  KT = Transpose<perm=[0,1,3,2]>(K)  s = MatMul(Q, KT)
        z = Where(seen, s, -10000.0)  p = Softmax(z)  {MERGED}""",
        ["where", "attention fill"],
    ),
    "packed, by slices and by Einsum": (
        """a = Slice(qkv, <0>, <64>, <2>)  b = Slice(qkv, <64>, <128>, <2>)
        c = Slice(qkv, <128>, <192>, <2>)  Q = Reshape(a, <2,34,4,16>)  K = Reshape(b, <2,34,4,16>)
        V = Reshape(c, <2,34,4,16>)  s = Einsum<equation="bqhd,bkhd->bhqk">(Q, K)  p = Softmax(s)
        y = Einsum<equation="bhqk,bkhd->bqhd">(p, V)""",
        ["attention"],
    ),
    "windows, with a mask for each": (
        f"""{HEADS} s = MatMul(Q, KT)  b = Add(s, {{1,4,34,34}})  r = Reshape(b, <1,2,4,34,34>)
        z = Add(r, {{1,2,1,34,34}})  f = Reshape(z, <2,4,34,34>)  p = Softmax(f)  {MERGED}""",
        ["attention add add"],
    ),
    "ONNX's own op, causal and grouped": (
        """a = Slice(k, <0>, <32>, <2>)  b = Slice(v, <0>, <32>, <2>)
        y = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(x, a, b)""",
        ["attention fill"],
    ),
    "shares that are wanted too": (
        f"{HEADS} s = MatMul(Q, KT)  p = Softmax(s)  o = MatMul(p, V)  y = Concat<axis=3>(o, p)",
        ["matmul", "softmax", "matmul", "concatenate"],
    ),
    "spelled softmax": (
        "m = ReduceMax(x, <2>)  c = Sub(x, m)  e = Exp(c)  s = ReduceSum(e, <2>)  y = Div(e, s)",
        ["softmax"],
    ),
    "softmax over channels": ("y = LogSoftmax<axis=1>(image)", ["log_softmax"]),
    "mean over tokens": ("y = ReduceMean(x, <1>)", ["mean"]),
    "sum over channels": ("y = ReduceSum(image, <1>)", ["sum"]),
    "gelu": (f"{DENSE}  g = Gelu(h)  y = Add(g, k)", ["dense add gelu add"]),
    "spelled gelu": (
        f"""{DENSE}  d = Div(h, 1.4142135)  e = Erf(d)  a = Add(e, 1.0)  b = Mul(h, a)
        g = Mul(b, 0.5)  y = Add(k, g)""",
        ["dense add gelu add"],
    ),
    "silu": (f"{DENSE}  s = Sigmoid(h)  y = Mul(h, s)", ["dense add gate"]),
    "elu": (f"{DENSE}  y = Elu(h)", ["dense add exp subtract multiply if_less"]),
    "snake": (
        "a = Mul(image, {16,1,1})  s = Sin(a)  p = Pow(s, 2.0)  y = Add(image, p)",
        ["map multiply sin multiply add"],
    ),
    "a floor under a logarithm": (
        "t = GreaterOrEqual(x, 0.1)  l = Log(x)  p = Pow(k, 5.0)  y = Where(t, l, p)",
        ["map log power if_less_equal"],
    ),
    "mean over axes that are not neighbours": ("y = ReduceMean(image, <0,2>)", ["mean", "mean"]),
    "layer norm": ("y = LayerNormalization(x, {64}, {64})", ["layer_norm multiply add"]),
    "spelled layer norm": (
        f"""{CENTRED}  p = Pow(c, 2.0)  s = ReduceMean(p, <-1>)  e = Add(s, 0.00001)  r = Sqrt(e)
        n = Div(c, r)  g = Mul(n, {{64}})  y = Add(g, {{64}})""",
        ["layer_norm multiply add"],
    ),
    "spelled RMS norm": (
        """p = Pow(x, 2.0)  s = ReduceMean(p, <-1>)  e = Add(s, 0.00001)  r = Sqrt(e)
        i = Div(1.0, r)  n = Mul(x, i)  y = Mul({64}, n)""",
        ["rms_norm multiply"],
    ),
    "no layer norm, as it is centred over other axes than its variance": (
        f"""{CENTRED}  p = Mul(c, c)  s = ReduceMean(p, <-1>)  e = Add(s, 0.00001)  r = Sqrt(e)
        o = ReduceMean(x, <1>)  d = Sub(x, o)  y = Div(d, r)""",
        ["mean"] * 3 + ["subtract", "multiply", "add", "sqrt", "subtract", "divide"],
    ),
    "instance norm": ("y = InstanceNormalization(image, {16}, {16})", ["group_norm multiply add"]),
    "group norm, as PyTorch writes it": (
        """r = Reshape(image, <2,4,-1>)  n = InstanceNormalization(r, {4}, {4})
        b = Reshape(n, <2,16,12,14>)  y = Mul(b, {16,1,1})""",
        ["group_norm multiply add multiply"],
    ),
    "a dense layer between convs": (
        """c = Conv<group=16, pads=[3,3,3,3]>(image, {16,1,7,7})  t = Transpose<perm=[0,2,3,1]>(c)
        m = MatMul(t, {16,16})  b = Transpose<perm=[0,3,1,2]>(m)  g = Mul({16,1,1}, b)
        y = Add(g, image)""",
        ["conv2d", "dense add"],
    ),
    "conv1d into tokens": (
        """c = Conv<pads=[1,1], strides=[2]>(line, {32,16,3})  r = Relu(c)
        t = Transpose<perm=[0,2,1]>(r)  y = Add(t, {150,32})""",
        ["conv2d maximum add"],
    ),
    "transposed conv": (
        "c = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(image, {16,8,4,4}, {8})  y = Relu(c)",
        ["conv2d add", "depth_to_space maximum"],
    ),
    "transposed conv1d": (
        "y = ConvTranspose<strides=[4], pads=[2,2]>(line, {16,8,8})",
        ["conv2d", "depth_to_space"],
    ),
    "resize": ('y = Resize<mode="linear">(image, , , <2,16,19,28>)', ["resize_linear"]),
    "resize of a few planes": (
        'c = Slice(image, <0>, <3>, <1>)  y = Resize<mode="linear">(c, , , <2,3,50,37>)',
        ["strided_slice", "resize_linear"],
    ),
    "a recurrence": (
        "t = Reshape(x, <4,17,64>)  y = RNN<hidden_size=32>(t, {1,32,64}, {1,32,32})",
        ["dense", "split", "map add add tanh", *["add", "dense add tanh"] * 3, "concatenate"],
    ),
    "squeeze and excite": (
        "p = GlobalAveragePool(image)  c = Conv(p, {16,16,1,1})  s = Sigmoid(c)  y = Mul(image, s)",
        ["avg_pool2d", "conv2d sigmoid", "map multiply"],
    ),
    "a running sum": ("y = CumSum(x, <1>)", ["cumsum"]),
    "a running sum from the end": ("y = CumSum<reverse=1>(x, <-1>)", ["take", "cumsum", "take"]),
    "a product": ("y = ReduceProd(qkv, <1>)", ["prod"]),
    "the places of the top few": ("t, y = TopK<axis=1>(x, <3>)", ["top"]),
    "the values of a whole sort": (
        "y, i = TopK<largest=0>(x, <64>)",
        ["top", "take", "multiply", "add", "take"],
    ),
    "a scatter of rows": (
        """t = Reshape(x, <68,64>)  u = Reshape(k, <68,64>)  i = Reshape(ids, <68,1>)
        y = ScatterND<reduction="add">(t, i, u)""",
        ["take", "multiply", "add", "broadcast_to", "strided_slice", "scatter of rows"],
    ),
    "a scatter by expanded indices": (
        """t = Reshape(x, <68,64>)  u = Reshape(k, <68,64>)  r = Reshape(ids, <68,1>)
        i = Expand(r, <68,64>)  y = ScatterElements<reduction="max">(t, i, u)""",
        ["broadcast_to", "take", "strided_slice", "scatter of rows"],
    ),
    "an assignment to a slice": (
        "u = Slice(k, <0>, <1>, <0>)  i = Reshape(<-1>, <1,1>)  y = ScatterND(x, i, u)",
        ["strided_slice", "scatter of rows"],
    ),
    "a scatter of elements": (
        """t = Reshape(x, <2,-1>)  u = Cast<to=1>(ids)
        y = ScatterElements<axis=1, reduction="add">(t, ids, u)""",
        ["take", "cast", "scatter"],
    ),
    "a concat of many": ("y = Concat<axis=2>(x, k, x, qkv, {2,34,3})", ["join"]),
    "a concat of many images": ("y = Concat<axis=2>(image, image, image, image, image)", ["join"]),
    "a tree of functions": (
        """a = Sigmoid(x)  b = Mul(a, k)  c = Sigmoid(v)  d = Tanh(k)  e = Mul(c, d)
        y = Add(b, e)""",
        ["map gate sigmoid tanh multiply add"],
    ),
    "a power for each row": (
        "a = Abs(x)  e = Slice(k, <0>, <1>, <2>)  s = Abs(e)  y = Pow(a, s)",
        ["strided_slice", "abs", "broadcast_to", "map abs power"],
    ),
    "a tiled mask": ("y = Tile(seen, <2,1,34,4>)", ["broadcast_to"]),
    "tokens mixed": (
        "t = Transpose<perm=[0,2,1]>(x)  m = MatMul(t, {34,34})  y = Transpose<perm=[0,2,1]>(m)",
        ["transpose", "dense", "transpose"],
    ),
    "keys that are tiled for several heads": (
        f"""{HEADS} a = Slice(K, <0>, <1>, <1>)  b = Tile(a, <1,4,1,1>)
        c = Transpose<perm=[0,1,3,2]>(b)  s = MatMul(Q, c)  p = Softmax(s)  {MERGED}""",
        ["attention"],
    ),
    "functions of two columns": (
        "t = Reshape(x, <-1,2>)  e = Exp(t)  y = Mul(e, {2})",
        ["map exp multiply"],
    ),
    "a function of float64 after a conv": (
        "c = Conv(image, {3,16,1,1})  d = Cast<to=11>(c)  y = Tanh(d)",
        ["conv2d", "cast", "tanh in float64"],
    ),
    "softmax in float64": (
        "d = Cast<to=11>(x)  y = Softmax(d)",
        ["cast", "max in float64", "subtract", "exp in float64", "sum in float64", "divide"],
    ),
    "embeddings": ("g = Gather({50,64}, ids)  y = Add(g, {64})", ["lookup add"]),
}


def model_of(forms, inputs=INPUTS):
    """In ONNX's text, but `{2,3}` is a random weight, `<2,3>` integers, and `1.0` a scalar."""
    rng = np.random.default_rng(0)
    constants = []
    lines = []

    def constant(match):
        numbers = [int(n) for n in (match[1] or match[2] or "0").split(",")]
        array = np.array(numbers) if match[2] else np.float32(match[3] or 0)
        array = rng.normal(0, 0.3, numbers).astype("float32") if match[1] else array
        constants.append(onnx.numpy_helper.from_array(np.asarray(array), f"_{len(constants)}"))
        return constants[-1].name

    for i, form in enumerate(forms):
        own = "|".join(re.findall(r"\b(\w+)(?=(?:, \w+)* = )", form))
        form = re.sub(rf'\b({own})\b(?![\w,>-]*")', rf"\1_{i}", form)
        lines.append(re.sub(r"\{([\d,]+)\}|<([-\d,]+)>|(-?\d+\.\d+)", constant, form))
    outputs = ", ".join(f"y_{i}" for i in range(len(forms)))
    text = f'<ir_version: 10, opset_import: ["": 23]> g ({inputs}) => ({outputs}) {{ %s }}'
    model = onnx.parser.parse_model(text % "\n".join(lines))
    model.graph.initializer.extend(constants)
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def what_runs(model, tmp_path):
    onnx.save(model, tmp_path / "model.onnx")
    net = with_kernels(Network(simplify(read_graph(tmp_path / "model.onnx", is_for_module=True))))
    groups = net.groups.values()
    inside = {i for group in groups for i in group.members}
    runs = [op.node.op for i, op in enumerate(net.ops) if i not in inside]
    for w, steps in ((group.task.workload, group.task.epilogue) for group in groups):
        words = [w.op, *(w.score_steps if w.op == "attention" else ()), *(s.op for s in steps)]
        if w.op == "scatter" and w.whole_rows:
            words.append("of rows")
        if w.dtypes[0] == "float64":
            words.append("in float64")
        runs.append(" ".join(words))
    return Counter(op for op in runs if op != "reshape")


@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_recognised(name, tmp_path):
    form, expected = FORMS[name]
    assert what_runs(model_of([form]), tmp_path) == Counter(expected)


def test_every_form_gives_the_right_numbers(tmp_path):
    rng = np.random.default_rng(1)
    seen = rng.random((2, 1, 1, 34)) < np.reshape([0.7, 0], (2, 1, 1, 1))  # one sees nothing
    inputs = {"seen": seen, "ids": rng.integers(-50, 50, (2, 34))}
    faults = against_onnx_runtime(model_of([form for form, _ in FORMS.values()]), tmp_path, inputs)
    assert {list(FORMS)[int(name[2:])]: fault for name, fault in faults.items()} == {}


LSTM = "t = Reshape(x, <17,4,64>)  y = LSTM<hidden_size=64>(t, {1,256,64}, {1,256,64})"


def test_an_lstm_multiplies_its_inputs_at_once_but_for_an_older_plan(tmp_path):
    onnx.save(model_of([LSTM]), tmp_path / "model.onnx")

    def products(*revision):
        graph = read_graph(tmp_path / "model.onnx", is_for_module=True)
        net = Network(simplify(graph, *revision))
        return Counter(op.workload.shape for op in net.ops if op.workload)

    assert products() == {(68, 64): 1, (4, 64): 16}
    assert products(1) == {(4, 128): 17}


def test_a_weight_that_many_layers_share_is_in_the_library_once(tmp_path):
    onnx.save(model_of([LSTM]), tmp_path / "model.onnx")
    module = gt.load_model(tmp_path / "model.onnx")
    plan = gt.tune(*module, budget=0, output=tmp_path)
    graph = plan.lower(read_network(*module, gt.OPT_OUT_OP)[0])
    held = {v for node in graph.nodes for v in node.inputs if v in graph.constants}
    assert sum(np.prod(graph.shape(v)) == 256 * 64 for v in held) == 2
    assert not plan.untuned and plan.check.error < 1e-5


def test_every_op_has_a_price_and_the_table_names_the_dearest_default(tmp_path):
    form = f"""{DENSE}  s = Pad(h, <0,9,0,0,9,0>)  r = Slice(k, <3>, <34>, <1>)
        y = Concat<axis=1>(s, r)"""
    onnx.save(model_of([form]), tmp_path / "model.onnx")
    plan = gt.tune(tmp_path / "model.onnx", budget=0)
    priced = {layer.op for layer in plan.layers if layer.seconds}
    assert priced == {"nn.pad", "strided_slice", "concatenate"}
    parts = plan.kernel_seconds + plan.transform_seconds + plan.default_seconds
    assert plan.cost == pytest.approx(parts)
    assert "the largest is concatenate 2x83x64" in str(plan)
    assert "the largest is concatenate" in plan._repr_html_()
