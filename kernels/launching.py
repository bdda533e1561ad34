"""Launches a compiled kernel with less Python than Triton spends on it.

In every launch, Triton reads its settings, formats the options into a string and checks the
kernel's global constants. A step of a small model has a hundred launches, and a GPU waits for them.
"""

from typing import Any

import triton
from triton.runtime import JITFunction, driver

# The versions whose `JITFunction.run` ends as ours does. With any other, Triton launches by itself.
_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
_IS_KNOWN = (3, 4) <= _VERSION <= (3, 9)


def _is_set(hook: Any) -> bool:
    """A hook is a function or None in Triton 3.4, and later a chain of functions."""
    return bool(getattr(hook, "calls", hook))


def cache_launches(kernel: Any) -> Any:
    """Decorates a `triton.jit` kernel that takes no callable grid and no `launch_metadata`.

    Triton's own binder still decides which compiled variant the arguments need. Triton makes each
    variant's first launch, and all launches that a profiler's hook watches. Its settings for
    compiling, such as TRITON_DEBUG, are therefore read only in that first launch.
    """
    if not (_IS_KNOWN and isinstance(kernel, JITFunction)):
        return kernel
    known: dict[tuple[Any, ...], tuple[Any, Any, Any]] = {}
    settings = triton.knobs.runtime

    def run(*arguments: Any, grid: tuple[int, ...], warmup: bool, **named: Any) -> Any:
        active = driver.active
        device = active.get_current_device()
        bound, variant, options = kernel.device_caches[device][-1](*arguments, **named)
        key = (device, *variant, *options.items())
        found = known.get(key)
        watched = _is_set(settings.launch_enter_hook) or _is_set(settings.launch_exit_hook)
        if found is None or warmup or watched or kernel.pre_run_hooks:
            compiled = JITFunction.run(kernel, *arguments, grid=grid, warmup=warmup, **named)
            if compiled is not None and not warmup:
                known[key] = compiled, compiled.run, (compiled.function, compiled.packed_metadata)
            return compiled
        compiled, launch, handles = found
        stream = active.get_current_stream(device)
        launch(*(*grid, 1, 1)[:3], stream, *handles, None, None, None, *bound.values())
        return compiled

    kernel.run = run
    return kernel
