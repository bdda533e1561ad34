"""Feeds the extension's entry points valid calls with one argument damaged.

A call must succeed or raise ValueError or TypeError. scripts/sanitize runs this under
AddressSanitizer and UBSan, which turn a stray access into a failure.
"""

import functools
import os

import numpy as np
import pytest
import torch

import graphormer_fast as gf
from graphormer_fast._native import C
from graphormer_fast.frozen.layers import as_fields
from graphormer_fast.frozen.weights import pack_model
from graphormer_fast.ops.layer import cpu as layer_cpu
from graphormer_fast.ops.layer import definition
from graphormer_fast.ops.layer.grouping import group_layers
from helpers import random_graphs, tiny_model

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

fuzz = hypothesis.settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "150")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
EXTREMES = st.sampled_from([-(2**63), -(2**31), -1, 0, 1, 2, 7, 255, 510, 2**16, 2**31, 2**63 - 1])
small = st.integers(1, 20)


def damaged(data, value):
    if isinstance(value, dict):
        key = data.draw(st.sampled_from(sorted(value)))
        return value | {key: damaged(data, value[key])}
    if isinstance(value, list) and value:
        i = data.draw(st.integers(0, len(value) - 1))
        middle = [damaged(data, value[i])] * data.draw(st.sampled_from([1, 1, 1, 0, 2]))
        return value[:i] + middle + value[i + 1 :]
    if isinstance(value, bool) or value is None or callable(value) or isinstance(value, str):
        return None
    if isinstance(value, float):
        return data.draw(st.floats())
    if not isinstance(value, np.ndarray):
        return data.draw(EXTREMES)
    axis = data.draw(st.integers(0, value.ndim - 1))
    poked = value.copy()
    if value.size:
        poked.flat[data.draw(st.integers(0, value.size - 1))] = np.int64(
            data.draw(EXTREMES)
        ).astype(value.dtype)
    shorter = value.take(range(value.shape[axis] - 1), axis)
    choices = [
        poked,
        poked,
        shorter,
        np.flip(value, axis),
        value[None],
        np.zeros(value.shape, np.int8),
        None,
    ]
    return choices[data.draw(st.integers(0, len(choices) - 1))]


def call_both_ways(data, function, *arguments, threaded=True):
    """Returns the valid call's result, and the damaged call's or None."""
    C.select_isa(data.draw(st.sampled_from(C.supported_isas())))
    last = [data.draw(st.integers(1, 3))] if threaded else []
    try:
        valid = function(*arguments, *last)
        changed = list(arguments)
        i = data.draw(st.integers(0, len(changed) - 1))
        changed[i] = damaged(data, changed[i])
        try:
            return valid, function(*changed, *last)
        except (ValueError, TypeError):
            return valid, None
    finally:
        C.select_isa("")


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@fuzz
@hypothesis.given(st.data(), st.lists(st.integers(1, 12) | st.just(260), min_size=1, max_size=3))
def test_graphs(data, nodes):
    generator = np.random.default_rng(data.draw(st.integers(0, 99)))
    edges = [int(generator.integers(3 * n)) for n in nodes]
    index = np.concatenate(
        [generator.integers(n, size=(2, e)) for n, e in zip(nodes, edges, strict=True)], 1
    )
    features = generator.integers(3, size=(sum(edges), 2))
    rows, _ = call_both_ways(
        data, C.embedding_rows, features, edges, "f", 2, 2000, 0, threaded=False
    )
    (types, first), _ = call_both_ways(data, C.intern_rows, rows, threaded=False)
    np.testing.assert_array_equal(rows[first][types], rows)

    def build(*arguments):  # Python holds node counts to node_limit
        return C.Graphs(nodes, *arguments)

    for graphs in call_both_ways(data, build, edges, index, types, 0, threaded=False):
        if graphs is not None:
            legacy = data.draw(st.booleans())
            (ids, distance, _), _ = call_both_ways(
                data, graphs.relations, 3, data.draw(st.booleans()), legacy
            )
            assert len(ids) == sum((n + 1) ** 2 for n in nodes) and ids.max() < len(distance)
            assert sum(graphs.degrees()[0]) == sum(graphs.degrees()[1])
            assert len(graphs.path_matrices(legacy, 2)[0]) == sum(n * n for n in nodes)
    if max(nodes) < 260:
        flags = [data.draw(st.booleans()) for _ in range(3)]
        call_both_ways(
            data, build(edges, index, types, 0).padded_pairs, rows[first], 4, *flags, np.zeros
        )


@fuzz
@hypothesis.given(st.data(), st.integers(1, 8), st.integers(0, 4), st.integers(0, 3))
def test_dense_arrays(data, n, hops, columns):
    edges = np.random.default_rng(n).integers(n, size=(2, 2 * n))
    path = C.Graphs([n], [2 * n], edges, None, 0).path_matrices(False, 1)[1].reshape(n, n)
    out = np.zeros((n, n, hops, columns), np.int64)
    call_both_ways(data, C.path_edges, [path], [np.ones((n, n, columns), np.int64)], [out], False)
    stacked = np.zeros((2, n, n + 1, hops, columns), np.int64)
    call_both_ways(
        data, lambda a, b, t: C.stack_blocks(a, b, 1, t), [out, out.astype(np.int32)], stacked
    )
    assert not stacked[:, :, n].any()


@fuzz
@hypothesis.given(
    data=st.data(),
    sizes=st.lists(st.integers(0, 60) | st.just(200), min_size=1, max_size=3),
    heads=small,
    dim=small | st.integers(1, 256),
)
def test_attention(attention_kernel, data, sizes, heads, dim):
    heads = min(heads, 400 // dim)
    tokens, pairs = sum(sizes), sum(n * n for n in sizes)
    ids = (np.arange(pairs) % 5).astype(data.draw(st.sampled_from([np.uint16, np.int32])))
    q, k, v, out, grad_out, *grad_qkv = (floats(tokens, heads, dim) for _ in range(8))
    factors = [floats(5, heads) if data.draw(st.booleans()) else None for _ in range(2)]
    grad_tables = [floats(5, heads) if data.draw(st.booleans()) else None for _ in range(3)]
    shared = (
        q,
        k,
        v,
        floats(5, heads),
        *factors,
        ids,
        np.array(sizes),
        out,
        floats(tokens, 2, heads),
    )
    settings = 0.5, data.draw(st.sampled_from([0.0, 0.5, 1.0])), 7
    C.attention_forward(*shared, *settings, 2)
    assert np.isfinite(out).all()
    call_both_ways(data, C.attention_forward, *shared, *settings)
    call_both_ways(
        data, C.attention_backward, *shared, grad_out, grad_qkv, *grad_tables, False, *settings
    )


@fuzz
@hypothesis.given(st.data(), small, st.integers(1, 70))
def test_rowwise(data, rows, width):
    x, y, out, unit = (floats(rows, width) for _ in range(4))
    weight, std = floats(width), floats(rows)
    C.add_norm_forward(x, y, weight, weight, out, unit, std, 1e-5, 0.1, 3, 2)
    assert np.isfinite(out).all()
    call_both_ways(data, C.add_norm_forward, x, y, weight, weight, out, unit, std, 1e-5, 0.1, 3)
    call_both_ways(
        data, C.add_norm_backward, x, weight, unit, std, out, y, floats(2, width), 0.1, 3
    )
    call_both_ways(data, C.gelu, x, y, out, 0.1, 3)


@fuzz
@hypothesis.given(st.data(), small, st.integers(1, 10), st.integers(1, 10))
def test_linear(data, rows, inputs, outputs):
    x, weight = floats(rows, 16 * inputs), floats(16 * outputs, 16 * inputs)
    bias, out = floats(16 * outputs), floats(rows, 16 * outputs)
    C.linear_forward(x, weight, bias, out, 2)
    np.testing.assert_allclose(out, x @ weight.T + bias, atol=1e-3)
    call_both_ways(data, C.linear_forward, x, weight, bias, out)
    call_both_ways(data, C.linear_backward, x, weight, out, x.copy(), weight.copy(), bias)


@functools.cache
def model_of(heads, dim, hidden, pre_norm):
    torch.manual_seed(0)
    widths = {"embedding_dim": heads * dim, "ffn_embedding_dim": hidden, "activation_dropout": 0.5}
    model = tiny_model(num_attention_heads=heads, pre_layernorm=pre_norm, **widths)
    return model.requires_grad_(False)


@functools.cache
def frozen_fields(format, *shape):
    return as_fields(pack_model(model_of(*shape), format))


GRAPH_SIZES = st.lists(small, min_size=1, max_size=3) | st.sampled_from([[50], [13] * 8])


@fuzz
@hypothesis.given(
    data=st.data(),
    sizes=GRAPH_SIZES,
    shape=st.sampled_from([(8, 2, 48, False), (2, 16, 16, True), (16, 1, 16, False)]),
    matmuls=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_whole_layer(data, sizes, shape, matmuls):
    encoder = model_of(*shape).encoder.graph_encoder
    batch = gf.collate(random_graphs(*sizes), model_of(*shape).config)
    x, table = encoder.embed(batch, None)
    rows = data.draw(st.sampled_from([None, batch.vnode_tokens]))
    ((_, form, weights),) = group_layers([encoder.layers[0].describe()])
    settings, seeds = form.options._replace(dtype=matmuls), torch.arange(4)[None]
    inputs = definition.LayerGroup(
        x, table, batch.layout, rows, seeds, settings, form.present, weights
    )
    out, _, saved = (x.numpy() for x in layer_cpu.CPU_LAYERS.shapes(inputs, True))
    (layer,), saved = layer_cpu.layer_fields(inputs, []), saved[0, : len(x)].copy()
    gradients = {
        name: x.copy() for name, x in layer.items() if getattr(x, "dtype", None) == np.float32
    }
    C.layer_forward(layer, out, saved, 2)
    assert np.isfinite(out).all()
    call_both_ways(data, C.layer_backward, layer, saved, out, gradients)
    call_both_ways(data, C.layer_forward, layer, out, data.draw(st.sampled_from([saved, None])))


@fuzz
@hypothesis.given(
    data=st.data(),
    sizes=GRAPH_SIZES,
    shape=st.sampled_from([(8, 3, 7, False), (3, 5, 50, True), (16, 1, 16, False)]),
    format=st.sampled_from(["fp32", "bf16", "int16", "int8", "small_int8"]),
    stage=st.sampled_from(["tokens", "vnodes", "outputs"]),
)
def test_frozen(data, sizes, shape, format, stage):
    fields, heads, width = frozen_fields(format, *shape), shape[0], shape[0] * shape[1]
    batch = gf.collate(random_graphs(*sizes), model_of(*shape).config)
    sizes, ids, tokens = batch.sizes.numpy(), batch.relation_ids.numpy(), batch.num_tokens
    names = "node_tokens node_rows in_degree_rows out_degree_rows"
    names += " relation_distance relation_edges edge_rows"
    arrays = [getattr(batch, name).numpy() for name in names.split()]
    extras = (
        floats(batch.num_nodes, width),
        data.draw(st.sampled_from([floats(len(ids), heads), None])),
    )
    classes = fields["classes"]
    out = floats(
        tokens if stage == "tokens" else len(sizes), classes if stage == "outputs" else width
    )
    arguments = sizes, ids, tokens, *arrays, *extras, stage, out
    out[:] = np.nan
    C.FrozenModel(fields).run(*arguments, 2)
    assert np.isfinite(out).all()

    x, table = floats(tokens, width), floats(batch.num_relations, heads)
    calls = [
        (C.FrozenModel(fields).run, *arguments),
        (lambda fields, threads: C.FrozenModel(fields).run(*arguments, threads), fields),
        (C.FrozenModel(fields).head, x, floats(tokens, classes)),
        (
            lambda fields, *rest: C.FrozenLayer(fields).run(*rest),
            *(fields["layers"][0], x, table, ids, sizes, x.copy()),
        ),
    ]
    call_both_ways(data, *calls[data.draw(st.sampled_from([0, 0, 1, 1, 2, 3]))])


@fuzz
@hypothesis.given(st.data(), st.lists(st.tuples(small, st.integers(0, 9)), min_size=1, max_size=3))
def test_join_graphs(data, counts):
    def join(*graphs):
        names = "num_nodes", "edge_index", "node_feat", "edge_feat"
        return C.join_graphs([dict(zip(names, graph, strict=False)) for graph in graphs], 99)

    integers = np.random.default_rng(0).integers
    graphs = [[n, *(integers(9, size=s) for s in ((2, e), (n, 3), (e, 2)))] for n, e in counts]
    joined, _ = call_both_ways(data, join, *graphs, threaded=False)
    for field, axis in ((1, 1), (2, 0), (3, 0)):
        expected = np.concatenate([graph[field] for graph in graphs], axis)
        np.testing.assert_array_equal(joined[field + 1], expected)


# RDKit's bytes for F/C=C/[C@H]([O-])c1ccoc1.[13CH2]
MOLECULE = bytes.fromhex(
    "efbeadde000000001000000004000000000000000b0000000a00000080010900200000000106006800000003"
    "0301060068000000030301062034000000020104082022000000ff0106402800000003040640680000000303"
    "0106406800000003030108402800000003020640680000000303010620b00100000202020d0000000b000104"
    "0401020a0203020003020304040304000305000506680c0607680c0708680c0809680c0905680c4201000000"
    "050506070809"
)


@fuzz
@hypothesis.given(st.integers(0, len(MOLECULE)), st.binary(max_size=4), st.integers(0, 4))
def test_molecules(at, inserted, removed):
    assert len(C.read_molecule(MOLECULE)[0]) == 11
    assert at == len(MOLECULE) or C.read_molecule(MOLECULE[:at]) is None
    if arrays := C.read_molecule(MOLECULE[:at] + inserted + MOLECULE[at + removed :]):
        assert (arrays[1] < len(arrays[0])).all()
