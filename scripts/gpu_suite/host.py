"""A padded Graphormer for `gf.accelerate`, so that the report needs no transformers."""

import functools

from torch import Tensor

import graphormer_fast as gf
from graphormer_fast import reference
from graphormer_fast.benchmark.case import Contender
from graphormer_fast.benchmark.peers.sdpa import SdpaLayers
from graphormer_fast.benchmark.stages.model_task import ModelTask


class Host(reference.DenseGraphormer):
    """The reference's embedding, bias and head, around layers that are modules and call SDPA."""

    def __init__(self, model: gf.Graphormer) -> None:
        weights = {key: x for key, x in model.state_dict().items() if ".layers." not in key}
        super().__init__(model.config, weights)
        self.layers = SdpaLayers(model, aligned=False).layers

    def _layer(self, name: str, x: Tensor, bias: Tensor) -> Tensor:
        return self.layers[int(name.rpartition(".")[2])](x, bias)


def contender(task: ModelTask, accelerated: bool) -> Contender:
    host = Host(task.model).eval()
    collate = functools.partial(reference.dense_batch, config=task.config)
    if accelerated:
        example = collate(task.sample)
        gf.accelerate(host, lambda: host(example), task.settings.backend)
    built = task.whole(host.to(task.device), collate, peer=not accelerated)
    if accelerated:
        print(gf.explain(host))
    return built
