import argparse
import collections
import json
import os
import shutil
import sys
import types

import pytest
import torch
from safetensors.torch import load_file, save_file

import graphormer_fast as gf
from graphormer_fast.compat import hf
from graphormer_fast.featurization import check_ogb
from helpers import (
    ROOT,
    assert_close,
    golden_graphs,
    golden_model,
    random_graphs,
    tiny_model,
    transformers_peer,
)

GRAPHS = random_graphs(12, 1, 30)
load = gf.Graphormer.from_pretrained


def predict(model, graphs=GRAPHS):
    return model.eval()(gf.collate(graphs, model.config))


@pytest.mark.parametrize(
    "options",
    [
        {"dialect": "hf", "spatial_pos_max": 4},
        {"dialect": "fairseq-legacy", "pre_layernorm": True, "edge_type": "single", "bias": False},
        {"target_mean": [1, 2, 3], "target_std": [4, 5, 6], "directed_degrees": True},
    ],
)
def test_round_trip(tmp_path, options):
    model = tiny_model(**options)
    model.save_pretrained(tmp_path / "new" / "model")
    loaded = load(tmp_path / "new" / "model")
    assert loaded.config == model.config and not loaded.training
    assert torch.equal(predict(loaded), predict(model))


def test_a_saved_model_of_format_1_still_opens():
    folder = ROOT / "tests" / "saved" / "format_1"
    expected = torch.tensor(json.loads((folder / "logits.json").read_text()))
    graphs = [{key: graph[key] for key in ("num_nodes", "edge_index")} for graph in golden_graphs()]
    assert_close(predict(load(folder), graphs), expected)


@pytest.mark.parametrize(
    "options", [{}, {"safe_serialization": False}, {"max_shard_size": "300KB"}]
)
def test_folders_that_transformers_writes(tmp_path, options):
    model = tiny_model()
    theirs = transformers_peer().model(model.config, model.state_dict())
    del theirs.config.dialect
    theirs.save_pretrained(tmp_path, **options)
    loaded = load(tmp_path)
    assert (loaded.config.dialect, loaded.config.spatial_pos_max) == ("hf", 20)
    assert_close(predict(loaded), theirs(**hf.GraphormerDataCollator(20, True)(GRAPHS)).logits)
    overridden = load(tmp_path, dialect="fairseq").config
    assert (overridden.dialect, overridden.spatial_pos_max) == ("fairseq", 1024)


@pytest.mark.parametrize("dialect", ["hf", "fairseq"])
def test_transformers_predicts_the_same_from_what_we_save(tmp_path, dialect):
    model = tiny_model(dialect=dialect, spatial_pos_max=4)
    model.save_pretrained(tmp_path, dialect="hf")
    cls = transformers_peer().module("modeling").GraphormerForGraphClassification
    theirs, report = cls.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    batch = hf.GraphormerDataCollator(theirs.config.spatial_pos_max, True)(GRAPHS)
    assert_close(theirs(**batch).logits, predict(model))
    assert_close(predict(load(tmp_path)), predict(model))


def test_a_hub_id(tmp_path, monkeypatch):
    model, asked = tiny_model(), []
    model.save_pretrained(tmp_path)
    hub = types.SimpleNamespace(snapshot_download=lambda name, **_: asked.append(name) or tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert torch.equal(predict(load("someone/graphormer")), predict(model))
    assert asked == ["someone/graphormer"]


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def write_fairseq(folder, name, **arguments):
    config, golden = golden_model(name)
    namespace = argparse.Namespace(spatial_pos_max=config.spatial_pos_max, **arguments)
    content = {"model": golden["fairseq_weight"], "cfg": {"model": namespace}}
    torch.save(content | {"extra_state": RunsCode(folder / "ran")}, folder / "best.pt")
    return folder / "best.pt", golden


@pytest.mark.parametrize("name", ["post_ln", "pre_ln", "single_hop", "masked"])
def test_fairseq_files_load_without_running_their_code(tmp_path, name):
    path, golden = write_fairseq(tmp_path, name, pre_layernorm=name == "pre_ln")
    assert_close(predict(load(path, dialect="fairseq"), golden_graphs()), golden["logits"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}]
)
def test_files_that_weights_only_loading_refuses(tmp_path, options):
    _, golden = golden_model("post_ln")
    content = {"model": golden["fairseq_weight"], "cache": collections.defaultdict(dict, a={})}
    torch.save(content, tmp_path / "best.pt", **options)
    model = load(tmp_path / "best.pt", dialect="fairseq")
    assert_close(predict(model, golden_graphs()), golden["logits"])


@pytest.mark.parametrize(
    "name, arguments, proven",
    [
        ("post_ln", {}, "fairseq-legacy"),
        ("single_hop", {"pre_layernorm": False}, "fairseq"),
        ("post_ln", {"pre_layernorm": False}, None),
        ("pre_ln", {"pre_layernorm": True}, None),
    ],
)
def test_the_path_rule_is_proven_or_asked_for(tmp_path, name, arguments, proven):
    path, _ = write_fairseq(tmp_path, name, **arguments)
    if proven:
        assert load(path).config.dialect == proven
    else:
        with pytest.raises(ValueError, match=r"dialect=.*get_all_edges"):
            load(path, dialect=None)
    for dialect in ("fairseq", "fairseq-legacy"):
        config = load(path, dialect=dialect).config
        assert (config.dialect, config.directed_degrees) == (dialect, False)


def test_a_file_without_the_models_options_proves_no_path_rule(tmp_path):
    weights = golden_model("post_ln")[1]["fairseq_weight"]
    for content in (weights, {"model": weights, "cfg": {"task": {"spatial_pos_max": 9}}}):
        torch.save(content, tmp_path / "best.pt")
        with pytest.raises(ValueError, match=r"dialect=.*activation_fn.*path rule"):
            load(tmp_path / "best.pt")


def test_our_model_saved_again_by_transformers_asks_for_its_dialect(tmp_path):
    model = tiny_model(directed_degrees=None)
    transformers_peer().model(model.config, model.state_dict()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="dialect='hf'"):
        load(tmp_path)
    assert load(tmp_path, dialect="fairseq").config.directed_degrees is False


@pytest.mark.parametrize(
    "source, name, own_data, feature_set",
    [
        ("pyg", "zinc", "", "pyg:zinc"),
        ("dgl", "qm9", "", "dgl:qm9"),
        ("ogb", "ogbg-molhiv", "", "ogb"),
        ("ogb", "pcqm4mv2", "", "ogb"),
        ("pyg", "mine", "data/", None),
    ],
)
def test_a_fairseq_file_records_its_features(tmp_path, source, name, own_data, feature_set):
    options = {"dataset_source": source, "dataset_name": name, "user_data_dir": own_data}
    config = load(write_fairseq(tmp_path, "post_ln", **options)[0]).config
    assert config.feature_set == feature_set
    if feature_set not in (None, "ogb"):
        with pytest.raises(ValueError, match=f"trained on '{feature_set}' features"):
            check_ogb(config)


def test_a_stored_model_is_protected_where_its_files_prove_its_graphs(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "saved" / "format_1", tmp_path / "model")
    assert load(folder).config.featurization is None
    (tmp_path / "history.json").write_text("[]")
    assert load(folder).config.featurization == load(tmp_path).config.featurization == "ogb"


@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "net.encoder."]
)
@pytest.mark.parametrize("entry", [None, "model", "state_dict", "model_state_dict"])
@pytest.mark.parametrize("keys", ["weight", "fairseq_weight"])
def test_a_state_dict_under_any_wrapper(tmp_path, prefix, entry, keys):
    _, golden = golden_model("post_ln")
    weights = {
        prefix + key.replace("layers.0.", "layers.0._orig_mod."): value
        for key, value in golden[keys].items()
    }
    torch.save({entry: weights, "epoch": 3} if entry else weights, tmp_path / "last.pt")
    with pytest.raises(ValueError, match="without a config"):
        load(tmp_path / "last.pt")
    model = load(tmp_path / "last.pt", dialect="fairseq", directed_degrees=False)
    assert_close(predict(model, golden_graphs()), golden["logits"])


def test_weights_beside_the_model_are_not_dropped(tmp_path):
    for other, message in (
        (torch.nn.Linear(3, 1), r"unexpected weight other\.weight outside model\."),
        (tiny_model(), "several models"),
    ):
        both = torch.nn.ModuleDict({"model": tiny_model(), "other": other})
        torch.save(both.state_dict(), tmp_path / "both.pt")
        with pytest.raises(ValueError, match=message):
            load(tmp_path / "both.pt", dialect="fairseq")


@pytest.mark.parametrize("name", ["model.safetensors", "best.safetensors"])
def test_safetensors_without_a_config_take_one_as_keywords(tmp_path, name):
    model = tiny_model(activation_fn="relu", dialect="hf")
    save_file(model.state_dict(), tmp_path / name)
    with pytest.raises(ValueError, match="without a config"):
        load(tmp_path / name)
    assert torch.equal(predict(load(tmp_path / name, **model.config.to_dict())), predict(model))


@pytest.mark.parametrize("activation", ["swish", "gelu_pytorch_tanh", "gelu_python"])
def test_transformers_other_names_for_activations(tmp_path, activation):
    model = tiny_model(dialect="hf")
    model.save_pretrained(tmp_path)
    cls = transformers_peer().module("modeling").GraphormerForGraphClassification
    theirs = cls.from_pretrained(tmp_path, activation_fn=activation)
    theirs.save_pretrained(tmp_path)
    expected = theirs(**hf.GraphormerDataCollator(20, True)(GRAPHS)).logits
    assert_close(predict(load(tmp_path)), expected)


def test_a_new_head(tmp_path):
    model = tiny_model(target_mean=[1, 2, 3], target_std=[1, 1, 1])
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="new_head=True"):
        load(tmp_path, num_classes=5, target_mean=None, target_std=None)
    tuned, batch = load(tmp_path, new_head=True, num_classes=5), gf.collate(GRAPHS, model.config)
    assert tuned(batch).shape == (3, 5)
    assert torch.equal(tuned.encode(batch), model.encode(batch))


@pytest.mark.parametrize("key", ["encoder.graph_encoder.layers.1.fc1.bias", "stray"])
def test_a_missing_or_unexpected_weight_is_named(tmp_path, key):
    tiny_model().save_pretrained(tmp_path)
    weights = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    if weights.pop(key, None) is None:
        weights[key] = torch.zeros(1)
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"(missing|unexpected) weight {key}"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "best.pt"])
def test_a_truncated_file_is_named(tmp_path, name):
    tiny_model().save_pretrained(tmp_path)
    write_fairseq(tmp_path, "post_ln")
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size // 2)
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        load(tmp_path / name if name == "best.pt" else tmp_path)


def test_foreign_files(tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "other.pt")
    with pytest.raises(ValueError, match=r"other\.pt is not a Graphormer checkpoint"):
        load(tmp_path / "other.pt")
    with pytest.raises(FileNotFoundError, match="neither"):
        load(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent")


def test_a_full_disk_is_an_os_error_and_leaves_the_old_model(tmp_path):
    resource = pytest.importorskip("resource")
    model = tiny_model()
    model.save_pretrained(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            tiny_model(num_classes=7).save_pretrained(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    assert torch.equal(predict(load(tmp_path)), predict(model))


def test_a_save_killed_between_its_two_files_opens_as_the_new_model(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    old_config, new = (tmp_path / "config.json").read_text(), tiny_model(dialect="hf")
    new.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(old_config)
    with pytest.warns(UserWarning, match="not the weights' own"):
        assert load(tmp_path).config == new.config
