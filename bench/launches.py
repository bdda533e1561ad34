"""Counts the launches and synchronizations in one step of a model, without the optimizer.

On a CPU, the model takes the GPU's route, and both are counted from the code. On a GPU, torch's
profiler counts the kernels, copies and memsets that really ran.
"""

import argparse
import functools
import itertools
import json
import os
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import graphormer_fast as gf
from graphormer_fast.benchmark import workloads
from graphormer_fast.benchmark.peers import transformers as transformers_peer
from graphormer_fast.compat.hf import GraphormerDataCollator
from graphormer_fast.config import PRESETS
from graphormer_fast.molecules.io.files import MoleculeFile
from launch_counter import Counts, count_launches

Call = Callable[[], Any]
# The last one's batch comes from our collator with `sizes=True`.
MODELS = ("ours", "transformers", "accelerated", "accelerated-sizes")


def profiled(call: Call) -> Counts:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        call()
        torch.cuda.set_sync_debug_mode("default")
    on_device = torch.autograd.DeviceType.CUDA
    return Counts(
        Counter(event.name[:80] for event in profile.events() if event.device_type == on_device),
        Counter(
            Path(one.filename).name for one in caught if "synchronizing CUDA" in str(one.message)
        ),
    )


def build(
    name: str, config: gf.GraphormerConfig, graphs: list[Any], device: str
) -> tuple[torch.nn.Module, Call]:
    """The model, and a call that gives its logits."""
    ours = gf.Graphormer(config, backend="triton")
    if name == "ours":
        batch = gf.collate(graphs, config).to(device)
        return ours.to(device), lambda: ours(batch)
    host = transformers_peer.model(config, ours.state_dict())
    if name != "transformers":
        gf.accelerate(host, backend="triton")
    collator = GraphormerDataCollator(
        on_the_fly_processing=True,
        multi_hop_max_dist=config.multi_hop_max_dist,
        sizes=name == "accelerated-sizes",
    )
    fields = collator([transformers_peer.item(graph) for graph in graphs])
    inputs = {key: value.to(device) for key, value in fields.items() if key != "labels"}
    return host.to(device), lambda: host(**inputs).logits


def step(model: torch.nn.Module, logits: Call, device: str, training: bool, half: bool) -> None:
    with torch.set_grad_enabled(training):
        with torch.autocast(device, torch.bfloat16, half):
            out = logits()
        if training:
            model.zero_grad()
            torch.nn.functional.l1_loss(out, torch.zeros_like(out)).backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--file", type=Path, help="molecules (default: synthetic ones)")
    add("--preset", choices=PRESETS, default="slim")
    add("--models", nargs="+", choices=MODELS, default=["ours"])
    add("--batch-size", type=int, default=64)
    add("--dropout", type=float, default=0.1, help="all three rates (default: %(default)s)")
    add("--pre-layernorm", action="store_true")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--by-name", action="store_true", help="list what is launched")
    add("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    if args.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"

    rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), args.dropout)
    config = gf.GraphormerConfig.preset(args.preset, pre_layernorm=args.pre_layernorm, **rates)
    if args.file:
        graphs = workloads.from_file(MoleculeFile(args.file), args.batch_size, 1).batches[0]
    else:
        graphs = workloads.synthetic(args.batch_size, 1).batches[0]

    rows = []
    for name in args.models:
        model, logits = build(name, config, graphs, args.device)
        for training, half in itertools.product((False, True), repeat=2):
            call = functools.partial(
                step, model.train(training), logits, args.device, training, half
            )
            measure = profiled if args.device == "cuda" else count_launches
            # The first call compiles, and lets an accelerated host trace its layers.
            call() if args.device == "cuda" else measure(call)
            counts = measure(call)
            launches, waits = counts.launches, counts.waits
            label = (
                f"{name}, {'training' if training else 'inference'}, {'bf16' if half else 'fp32'}"
            )
            print(f"{label}: {launches.total()} launches, {waits.total()} syncs", flush=True)
            for kernel, count in launches.most_common() if args.by_name else ():
                print(f"{count:6}  {kernel}{' (synchronizes)' * (kernel in waits)}")
            rows.append({"name": label, **vars(counts)})
            if args.json:  # after each row, in case a later one runs out of time
                args.json.write_text(json.dumps(rows, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
