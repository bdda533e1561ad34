"""Checkpoints that a real fairseq writes."""

import argparse

import pytest
import torch

import graphormer_fast as gf
from helpers import assert_close, golden_graphs, golden_model

pytest.importorskip("fairseq")

from fairseq import checkpoint_utils, criterions, models, options, tasks, trainer
from fairseq.dataclass.utils import convert_namespace_to_omegaconf


class Weights(models.BaseFairseqModel):
    """Holds the reference's weights under the reference's keys."""

    def __init__(self, weights):
        super().__init__()
        for key, value in weights.items():
            *path, name = key.split(".")
            module = self
            for part in path:
                if not hasattr(module, part):
                    module.add_module(part, torch.nn.Module())
                module = getattr(module, part)
            module.register_parameter(name, torch.nn.Parameter(value))


@pytest.fixture(scope="module")
def training():
    """A fairseq trainer, configured as `fairseq-train` configures the reference's."""
    config, golden = golden_model("masked")
    flags = "--optimizer adam --lr 2e-4 --lr-scheduler inverse_sqrt --cpu --batch-size 4"
    args = options.parse_args_and_arch(
        options.get_training_parser(), ["data", "--arch", "lstm", *flags.split()]
    )
    cfg = convert_namespace_to_omegaconf(args)
    cfg._set_flag("allow_objects", True)  # what fairseq does to keep a model's Namespace
    cfg.model = argparse.Namespace(
        _name="graphormer_slim",
        encoder_layers=config.num_hidden_layers,
        pre_layernorm=False,
        act_dropout=0.25,
        activation_fn="gelu",
    )
    cfg.task = {
        "_name": "graph_prediction",
        "spatial_pos_max": config.spatial_pos_max,
        "multi_hop_max_dist": config.multi_hop_max_dist,
        "edge_type": "multi_hop",
    }
    task = tasks.FairseqTask(cfg.task)
    model = Weights(golden["fairseq_weight"])
    run = trainer.Trainer(cfg, task, model, criterions.FairseqCriterion(task))
    run.consolidate_optimizer()
    return run, golden


@pytest.mark.parametrize("as_omegaconf", [False, True])
def test_a_real_checkpoint(tmp_path, training, as_omegaconf):
    run, golden = training
    path = tmp_path / "checkpoint_best.pt"
    if as_omegaconf:  # as older versions of the trainer saved it
        checkpoint_utils.torch_persistent_save(run.state_dict() | {"cfg": run.cfg}, str(path))
    else:
        run.save_checkpoint(str(path), {"val_loss": 0.1})
    assert (b"omegaconf.dictconfig" in path.read_bytes()) == as_omegaconf
    model = gf.Graphormer.from_pretrained(path, dialect="fairseq")
    assert model.config.spatial_pos_max == run.cfg.task.spatial_pos_max < 1024
    assert model.config.activation_dropout == 0.25
    assert_close(model(gf.collate(golden_graphs(), model.config)), golden["logits"])
