"""Runs docs/recipes.md with the real frameworks, and checks what it leaves behind."""

import copy
import functools
import importlib.util
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks

import graphormer_fast as gf
from graphormer_fast.reference import dense_batch
from helpers import (
    ROOT,
    assert_close,
    assert_gradients_close,
    random_graphs,
    tiny_model,
    transformers_peer,
)


def recipe(heading, *libraries):
    for library in ("rdkit", *libraries):
        pytest.importorskip(library)
    sections = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8").split("\n## ")
    names = {"__name__": "recipes"}
    for section in sections:
        if section.startswith(("# Recipes", *heading)):
            for block in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
                exec(block, names)
    return names


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_own_biases_and_features():
    made = recipe(["A bias", "A relation", "Float"])
    made["logits"].sum().backward()
    assert made["table"].grad.all() and made["project"].weight.grad.any()
    assert made["ids"].sum() == 6**2 + 3**2 + 4**2


def test_a_factor_per_relation():
    made = recipe(["A factor"])
    made["out"].square().sum().backward()
    assert made["rates"].grad.all()


def test_training_on_forces():
    spec = importlib.util.spec_from_file_location("forces", ROOT / "examples" / "forces.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    errors = example.main(40)
    assert errors[-1] < 0.5 * errors[0]


def test_lightning_trains_in_bf16_and_loads_its_checkpoint():
    made = recipe(["Lightning"], "lightning")
    assert made["loaded"].model.config == made["config"]
    trained = made["trainer"].lightning_module.state_dict()
    for name, value in made["loaded"].state_dict().items():
        assert torch.equal(value, trained[name].float())
    assert made["alone"].config == made["config"]
    batch = made["collate"](made["graphs"])
    assert torch.equal(made["alone"](batch), made["loaded"].model.eval()(batch))


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_lightning_leaves_labels_unrounded(precision):
    lightning = pytest.importorskip("lightning")
    model, seen = tiny_model(num_classes=1), []
    graphs = [random_graphs(2)[0] | {"y": 1234.5, "charge": [0.123, 1001.0]}]
    batch = gf.collate(graphs, model.config, keep=["charge"])

    class Recorder(lightning.LightningModule):
        def training_step(self, batch):
            seen.append(batch)
            return self.model(batch, labels=batch.y)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    (module := Recorder()).model = model
    loader = torch.utils.data.DataLoader([batch], None, collate_fn=lambda batch: batch)
    lightning.Trainer(max_epochs=1, barebones=True, precision=precision).fit(module, loader)
    assert seen[0].y.tolist() == [[1234.5]]
    assert seen[0].node_data["charge"].tolist() == torch.tensor([0.123, 1001.0]).tolist()


def test_the_target_per_atom_is_the_same_with_a_capacity():
    made = recipe(["Float"])
    described, config = made["described"], made["config"]
    made["model"].eval()
    capacity = gf.Capacity.fit(described * 2, config, 6)
    plain, padded = (
        made["charge_loss"](
            gf.collate(described, config, keep=["descriptors", "charge"], capacity=c)
        )
        for c in (None, capacity)
    )
    assert_close(padded, plain)


@pytest.mark.parametrize("safetensors", [True, False])
def test_what_the_trainer_saves_loads_with_its_config(safetensors):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    scaling = {"target_mean": [1, 2, 3], "target_std": [4, 5, 6]}
    model = tiny_model(activation_fn="relu", dialect="fairseq-legacy", **scaling)
    keys, graphs = list(model.state_dict()), [g | {"y": [0.0, 1, 2]} for g in random_graphs(5, 9)]
    options = {"remove_unused_columns": False, "report_to": "none", "num_train_epochs": 1}
    arguments = transformers.TrainingArguments("out", save_safetensors=safetensors, **options)
    collate = functools.partial(gf.collate, config=model.config)
    trainer = transformers.Trainer(model, arguments, collate, graphs)
    trainer.train()
    trainer.save_model("final")
    for folder in ("final", "out/checkpoint-1"):
        loaded = gf.Graphormer.from_pretrained(folder)
        assert loaded.config == model.config
        assert torch.equal(loaded(collate(graphs)), model.eval()(collate(graphs)))
    assert list(model.state_dict()) == keys
    if not safetensors:
        model.load_state_dict(torch.load("final/pytorch_model.bin"), strict=True)


def test_labels_of_minus_100_count_for_nothing():
    model = tiny_model()
    batch = gf.collate(random_graphs(8, 5, 9), model.config)
    logits, labels = model(batch), torch.tensor([2, -100, 1])
    assert_close(model(batch, labels=labels)["loss"], F.cross_entropy(logits, labels))
    assert model(batch, labels=torch.full((3,), -100))["loss"] == 0
    labels = torch.tensor([[0, 1, -100], [-100, -100, -100], [1, 1, 0]])
    known = labels >= 0
    expected = F.binary_cross_entropy_with_logits(logits[known], labels[known].float())
    assert_close(model(batch, labels=labels)["loss"], expected)
    model, labels = tiny_model(num_classes=1), torch.tensor([[1.0], [-100], [2]])
    assert_close(model(batch, labels=labels)["loss"], F.mse_loss(model(batch), labels))


def test_lightning_sees_every_graph_in_new_batches_each_epoch():
    lightning = pytest.importorskip("lightning")
    nodes, epochs = torch.randint(1, 30, (60,)).tolist(), [[] for _ in range(6)]

    class Recorder(lightning.LightningModule):
        def training_step(self, batch):
            epochs[self.current_epoch].append(frozenset(batch.tolist()))

        def configure_optimizers(self):
            return None

    sampler = gf.BudgetBatchSampler(nodes, max_tokens=80, max_pairs=1800)
    loader = torch.utils.data.DataLoader(range(60), batch_sampler=sampler)
    lightning.Trainer(max_epochs=6, barebones=True).fit(Recorder(), loader)
    for earlier, batches in zip([[], *epochs], epochs, strict=False):
        assert sorted(graph for batch in batches for graph in batch) == list(range(60))
        assert len(set(batches) & set(earlier)) <= 1
        for sizes in ([nodes[graph] + 1 for graph in batch] for batch in batches):
            assert sum(sizes) <= 80 and sum(n * n for n in sizes) <= 1800


def test_the_trainer():
    made = recipe(["transformers"], "transformers", "accelerate")
    trainer, model, graphs = made["trainer"], made["model"].eval(), made["graphs"]
    batch = made["collate"](graphs)
    assert trainer.state.global_step == 3
    assert_close(torch.from_numpy(made["predictions"]), model(batch))
    assert torch.equal(made["loaded"](batch), model(batch))
    expected = F.mse_loss(model(batch), batch.y).item()
    assert trainer.evaluate(graphs)["eval_loss"] == pytest.approx(expected)
    unlabelled = [{name: x for name, x in graphs[0].items() if name != "y"}]
    assert trainer.predict(unlabelled).predictions.shape == (1, 1)
    trainer.compute_loss_func = lambda out, labels, **_: F.l1_loss(out["logits"], labels)
    expected = F.l1_loss(model(batch), batch.y).item()
    assert trainer.evaluate(graphs)["eval_loss"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "classes, labels",
    [(1, [0.5, torch.nan, 2]), (3, [2, 0, 1]), (2, [[0, 1], [torch.nan, 1], [1, 0]])],
)
def test_the_loss_is_that_of_transformers(classes, labels):
    peer, graphs, labels = transformers_peer(), random_graphs(8, 5, 9), torch.tensor(labels)
    model = tiny_model(dialect="hf", spatial_pos_max=20, num_classes=classes)
    theirs = peer.model(model.config, model.state_dict())
    expected = theirs(**peer.collate(graphs) | {"labels": labels}).loss
    expected = expected / 5 if labels.dim() == 2 else expected  # there, a sum
    assert_close(model(gf.collate(graphs, model.config), labels=labels)["loss"], expected)


def test_checkpointing_by_layer_keeps_less_and_changes_nothing():
    model = tiny_model(dropout=0.2, attention_dropout=0.2, activation_dropout=0.2)
    batch, lean = gf.collate(random_graphs(30, 20), model.config), copy.deepcopy(model)
    lean.gradient_checkpointing_enable()
    kept = []
    for one in (model, lean):
        kept.append([])
        torch.manual_seed(1)
        with saved_tensors_hooks(lambda x: kept[-1].append(x.numel()) or x, lambda x: x):
            loss = one.encode(batch).square().mul(torch.arange(32)).sum()
        loss.backward()
    assert sum(kept[1]) < sum(kept[0]) / 2
    assert_gradients_close(dict(lean.named_parameters()), dict(model.named_parameters()))


def test_onnx_takes_other_batches():
    onnxruntime = pytest.importorskip("onnxruntime")
    made = recipe(["ONNX"], "onnxscript", "numba")
    assert [path.name for path in Path().glob("*.onnx*")] == ["graphormer.onnx"]
    session = onnxruntime.InferenceSession("graphormer.onnx")
    for smiles in (["CCCCCCCCCCCCO"], ["C", "CN", "c1ccncc1", "CCl", "OO", "CCCF"]):
        graphs = [gf.from_smiles(one) for one in smiles]
        batch = dense_batch(graphs, made["config"])
        (out,) = session.run(None, {x.name: batch[x.name].numpy() for x in session.get_inputs()})
        assert_close(
            torch.from_numpy(out), made["model"].eval()(gf.collate(graphs, made["config"]))
        )
