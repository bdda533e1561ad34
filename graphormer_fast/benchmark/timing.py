"""Times contenders in turns, so that a busy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from .case import OURS, TOLERANCES, Case, Contender, Settings, Unavailable
from .cuda_graphs import replayed_name
from .memory import peak_bytes

_MATMUL = "matmul"
_TURN_SECONDS = 0.05
_LEAST_ROUNDS = 3
_CPU_MATMUL_SIDE = 1024
_EVICTED_BYTES = 256 << 20

Option = TypeVar("Option")


def seconds(call: Callable[[], Any], device: torch.device) -> float:
    """The time until the call's work is done. A GPU measures it itself, with events."""
    synchronize = getattr(getattr(torch, device.type), "synchronize", lambda: None)
    synchronize()
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        synchronize()
        return float(start.elapsed_time(end)) / 1e3
    started = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - started


def _wait_for_idle_threads() -> None:
    """Idle thread pools spin for a while, on the cores that the next contender needs."""
    nap = 0.004
    for _ in range(60):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 4:
            return


def fastest(
    options: Sequence[Option], build: Callable[[Option], Callable[[], Any]], device: torch.device
) -> Option:
    """The option whose call is the fastest. The search ends at a clearly slower option."""
    if len(options) == 1:
        return options[0]
    times: list[float] = []
    for option in options:
        call = build(option)
        _wait_for_idle_threads()
        tries = [seconds(call, device) for _ in range(3)]
        while sum(tries[1:]) < _TURN_SECONDS and len(tries) < 100:
            tries.append(seconds(call, device))
        times.append(min(tries))
        if times[-1] > 1.3 * min(times):
            break
    return options[times.index(min(times))]


def _reason(error: Exception) -> str:
    if isinstance(error, Unavailable):
        return str(error)
    first_line = (str(error).strip().splitlines() or [""])[0][:120]
    if isinstance(error, ImportError):
        return f"missing: {first_line}"
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
        return f"out of memory: {first_line}"
    return f"does not run: {type(error).__name__}: {first_line}"


def _matmul(settings: Settings) -> tuple[Callable[[], Any], float]:
    side = _CPU_MATMUL_SIDE if settings.device.type == "cpu" else 8192
    # torch's half-precision matmuls can be very slow on a CPU, and our kernels there use fp32.
    dtype = torch.float32 if settings.device.type == "cpu" else settings.dtype
    a, b, out = torch.randn(3, side, side, device=settings.device, dtype=dtype)
    return lambda: torch.mm(a, b, out=out), 2 * side**3


def _take_turns(
    contenders: dict[str, Contender], settings: Settings, show: Callable[[str], None]
) -> dict[str, list[float]]:
    device, budget = settings.device, settings.seconds
    # Reading this on all of torch's threads leaves nothing else in their caches.
    ballast = torch.ones(_EVICTED_BYTES // 4, device=device) if settings.cold else None
    mixed = any(contender.own_threads for contender in contenders.values())

    def sample(contender: Contender) -> float:
        if ballast is not None:
            ballast.sum()
            if contender.own_threads:
                _wait_for_idle_threads()
        return seconds(contender.run, device)

    samples: dict[str, list[float]] = {name: [] for name in contenders}
    rounds, deadline = 0, time.monotonic() + budget
    while rounds < _LEAST_ROUNDS or time.monotonic() < deadline:
        rounds += 1
        for name, contender in contenders.items():
            show(f"timing {name}")
            if mixed:
                _wait_for_idle_threads()
            end = time.monotonic() + min(_TURN_SECONDS, budget)
            samples[name].append(sample(contender))
            while time.monotonic() < end:
                samples[name].append(sample(contender))
    return samples


def measure(
    case: Case, settings: Settings, show: Callable[[str], None] = lambda text: None
) -> dict[str, Any]:
    """Checks and times a case, and returns its entry for the report. `show` gets the progress."""
    results: dict[str, dict[str, Any]] = {}
    ready, batches = {}, len(case.workload.batches)
    chosen = {OURS, *settings.contenders}
    chosen.update(case.contenders if settings.peers is None else settings.peers)
    chosen.update([replayed_name(name) for name in chosen])
    for name in filter(chosen.__contains__, case.contenders):
        show(f"checking {name}")
        try:
            contender = case.contenders[name]()
            if not (error := contender.error or 0) <= TOLERANCES[settings.dtype]:
                raise Unavailable(f"wrong output: error {error:.1e} against the reference")
            if (first := seconds(contender.run, settings.device)) < 0.2:
                contender.run()  # a first call may leave lazily built state behind
            # A runtime or a CUDA graph keeps its memory, so a call would seem to add none.
            keeps_memory = contender.own_threads or contender.replayed
            peak = None if keeps_memory else peak_bytes(contender.run, settings.device)
        except Exception as failure:  # a peer may fail in any way; the report says how
            if name == OURS and not isinstance(failure, Unavailable):
                raise
            results[name] = {"name": name, "unavailable": _reason(failure)}
            continue
        ready[name] = contender
        results[name] = {"name": name, "error": contender.error, "peak_bytes": peak}
        results[name] |= {"note": contender.note, "peer": contender.peer}
        results[name] |= {"replayed": contender.replayed, "first_ms": first / batches * 1e3}

    matmul, matmul_flops = _matmul(settings)
    samples = _take_turns(ready | {_MATMUL: Contender(matmul, None)}, settings, show)
    rate = matmul_flops / statistics.median(samples.pop(_MATMUL))
    workload, graphs = case.workload, sum(map(len, case.workload.batches))
    for name, times in samples.items():
        low, median, high = statistics.quantiles(times, method="inclusive")
        results[name] |= {
            "median_ms": median / batches * 1e3,
            "spread": (high - low) / median,
            "quartiles_ms": [low / batches * 1e3, high / batches * 1e3],
            "samples": len(times),
            "graphs_per_s": graphs / median,
            "gflops": case.flops / median / 1e9 or None,
            "share_of_matmul": case.flops / median / rate or None,
        }
    return {
        "stage": case.stage,
        "work": case.work,
        "shape": case.shape,
        "workload": workload.name,
        "nodes": workload.nodes,
        "batches": batches,
        "graphs": graphs,
        "batch_size": len(workload.batches[0]),
        "pairs": workload.pairs(),
        "heads": settings.config.num_attention_heads if case.flops else None,
        "dropout": settings.dropout if case.training else 0.0,
        "cold": settings.cold,
        "with_collation": settings.with_collation and case.stage == "model",
        "pair_bias": settings.pair_bias and case.stage == "model",
        "padding_factor": workload.padded_pairs() / workload.pairs(),
        "matmul_gflops": rate / 1e9,
        "contenders": list(results.values()),
    }
