"""The `graphormer-fast` command."""

import argparse
import atexit
import gc
import io
import sys
from collections.abc import Sequence

from .. import __version__


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 if a kernel gave a wrong result, or 2 for any other error."""
    is_own_process = argv is None
    if is_own_process:  # collecting among torch's million lasting objects would take a second
        gc.disable()
    from . import bench, check, predict, train

    if is_own_process:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton would report its objects as leaked

    parser = argparse.ArgumentParser("graphormer-fast", description="Graphormer, exact and fast.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    modules = {"bench": bench, "check": check, "predict": predict, "train": train}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a column's name may be in any script
    try:
        return int(args.run(args))
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"graphormer-fast: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
