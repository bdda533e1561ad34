"""Python's time in one step on the GPU's route, without the optimizer. It needs no GPU.

Triton compiles the kernels for sm90 and does all of its usual work for a launch, but the launcher
at the end does nothing. torch's own operators run on the CPU, on graphs so small that their
arithmetic does not count. The models take turns, and the figures are CPU time on one thread.
"""

import argparse
import functools
import os
import statistics
import time
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from launches import MODELS, build, step
from triton.backends.compiler import GPUTarget

import graphormer_fast as gf
from graphormer_fast.benchmark import workloads


class IdleLauncher:
    def __init__(self, *kernel: Any) -> None:
        pass

    def __call__(self, *arguments: Any, **options: Any) -> None:
        pass


def use_idle_driver() -> None:
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=IdleLauncher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 227 << 10},
            # The module, the function, its registers and spills, and the most threads.
            load_binary=lambda *kernel: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
    triton.runtime.driver.set_active(driver)
    # Triton is to compile, while the package takes CPU tensors as it does for the interpreter.
    triton.knobs.runtime.interpret = False
    os.environ["TRITON_INTERPRET"] = "1"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--bf16", action="store_true", help="under autocast (default: fp32)")
    parser.add_argument("--steps", type=int, default=30, help="default: %(default)s")
    args = parser.parse_args()
    use_idle_driver()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # buffers that no kernel fills may hold them, and they are slow
    rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.1)
    # The slim model's depth, but so narrow that work on the weights takes no time either.
    config = gf.GraphormerConfig.preset("slim", embedding_dim=16, ffn_embedding_dim=16, **rates)
    graphs = [workloads.synthetic(1, 1, nodes).batches[0][0] for nodes in (2, 4, 3)]
    models = {name: build(name, config, graphs, "cpu") for name in args.models}

    print("model\tpass\tms\tover transformers'")
    for training in (False, True):
        calls = {
            name: functools.partial(step, model.train(training), logits, "cpu", training, args.bf16)
            for name, (model, logits) in models.items()
        }
        times: dict[str, list[float]] = {name: [] for name in calls}
        # A host would number a CPU's pairs in C++, which it cannot do for a GPU's.
        with mock.patch.object(torch.Tensor, "is_cpu", False):
            for _ in range(2 + args.steps):
                for name, call in calls.items():
                    start = time.thread_time()
                    call()
                    times[name].append(1e3 * (time.thread_time() - start))
        medians = {name: statistics.median(some[2:]) for name, some in times.items()}
        for name, ms in medians.items():
            ratio = f"{ms / medians['transformers']:.2f}" if "transformers" in medians else "-"
            print(name, "training" if training else "inference", f"{ms:.1f}", ratio, sep="\t")


if __name__ == "__main__":
    main()
