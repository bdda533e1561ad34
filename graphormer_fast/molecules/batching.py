"""What training and prediction share: the device, and batches that fit into its memory."""

from collections.abc import Iterator, Sequence

import torch

# Memory grows with the pairs of tokens. This many are 64 molecules of 255 atoms.
MAX_PAIRS = 2**22


def cut_batches(num_nodes: Sequence[int], batch_size: int) -> Iterator[slice]:
    """Slices of at most `batch_size` graphs and MAX_PAIRS pairs. A larger graph is alone."""
    start = pairs = 0
    for index, nodes in enumerate(num_nodes):
        if index > start and (index - start == batch_size or pairs + (nodes + 1) ** 2 > MAX_PAIRS):
            yield slice(start, index)
            start, pairs = index, 0
        pairs += (nodes + 1) ** 2
    if num_nodes:
        yield slice(start, len(num_nodes))


def open_device(name: str | torch.device) -> torch.device:
    """Checks that the device works and, if it is a GPU, makes it the current one."""
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {name}: {str(error).splitlines()[0]}") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")
