"""Runs docs/recipes.md with the real frameworks, and checks what it leaves behind."""

import copy
import importlib.util
import re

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
    session = onnxruntime.InferenceSession("graphormer.onnx")
    for smiles in (["CCCCCCCCCCCCO"], ["C", "CN", "c1ccncc1", "CCl", "OO", "CCCF"]):
        graphs = [gf.from_smiles(one) for one in smiles]
        batch = dense_batch(graphs, made["config"])
        (out,) = session.run(None, {x.name: batch[x.name].numpy() for x in session.get_inputs()})
        assert_close(
            torch.from_numpy(out), made["model"].eval()(gf.collate(graphs, made["config"]))
        )
