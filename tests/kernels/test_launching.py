"""A cached launch hands the GPU's launcher what Triton's own would. No GPU takes part."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton", "3.4")

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from graphormer_fast.kernels import launching

pytestmark = pytest.mark.skipif(not launching._IS_KNOWN, reason="this Triton launches by itself")


def fill(x, y, count, scale, WIDTH: tl.constexpr):
    """Never compiled: only its signature matters."""


@pytest.fixture
def gpu(monkeypatch):
    """Stands in for the driver and the compiler. Notes each launch, with the variant it used."""
    gpu = SimpleNamespace(device=0, stream=0, launches=[], slow=0)
    driver = SimpleNamespace(
        get_current_device=lambda: gpu.device,
        get_current_stream=lambda device: gpu.stream,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )

    def launch_metadata(*_):
        gpu.slow += 1

    def compile(source, options, **_):
        variant = gpu.device, source.signature, source.constants, source.attrs, options["num_warps"]
        return SimpleNamespace(
            # Left out: the metadata and the two hooks, which only a profiler needs.
            run=lambda *given: gpu.launches.append(given[:6] + given[9:]),
            function=repr(variant),
            packed_metadata=options["num_warps"],
            launch_metadata=launch_metadata,
        )

    monkeypatch.setattr(type(triton.runtime.driver), "active", driver, raising=False)
    monkeypatch.setitem(vars(triton.runtime.driver), "active", driver)
    monkeypatch.setattr(triton.compiler, "compile", compile)
    return gpu


def test_each_launch_reaches_the_variant_that_triton_chooses(gpu):
    x, half = torch.zeros(64), torch.zeros(64, dtype=torch.bfloat16)
    calls = [
        ((3,), (x, x, 5, 0.5, 8), {}),
        ((4, 2), (x[16:], x, 7, 0.25, 8), {}),
        ((3,), (x[1:], x, 5, 0.5, 8), {}),
        ((3,), (half, x, 5, 0.5, 8), {}),
        ((3,), (x, None, 5, 0.5, 8), {}),
        *[((1, 2, 3), (x, x, count, 0.5, 8), {}) for count in (1, 16, 2**31 + 1)],
        ((3,), (x, x, 5), {"WIDTH": 4, "scale": 0.5}),
        ((3,), (x, x, 5, 0.5, 8), {"num_warps": 2}),
    ]

    def launches(kernel):
        gpu.launches, gpu.slow = [], 0
        for gpu.device, gpu.stream in [(0, 1), (1, 2), (0, 3)]:
            for grid, arguments, options in calls:
                kernel[grid](*arguments, **options)
        return [[id(x) if torch.is_tensor(x) else x for x in one] for one in gpu.launches]

    expected = launches(triton.JITFunction(fill))
    assert launches(launching.cache_launches(triton.JITFunction(fill))) == expected
    assert len(expected) == 3 * len(calls) and gpu.slow == 2 * (len(calls) - 1)


def test_a_profiler_sees_every_launch(gpu, monkeypatch):
    kernel = launching.cache_launches(triton.JITFunction(fill))
    kernel[(1,)](None, None, 5, 0.5, 8)
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", print)
    kernel[(1,)](None, None, 5, 0.5, 8)
    assert gpu.slow == 2
