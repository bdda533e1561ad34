"""The steps that time a plan's setups, and those that compile their kernels beforehand."""

import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from graphormer_fast import reference
from graphormer_fast.benchmark import cuda_graphs, timing, workloads
from graphormer_fast.benchmark.case import OURS, OURS_REPLAYED, Case, Contender, Settings
from graphormer_fast.benchmark.reports.tables import table, timed_rows
from graphormer_fast.benchmark.stages import attention, model
from graphormer_fast.benchmark.stages.model_task import ModelTask
from graphormer_fast.benchmark.workloads import Workload, graph_files
from graphormer_fast.cli.common import describe_machine
from graphormer_fast.molecules.io.files import MoleculeFile

from . import host
from .plans import DTYPES, PRESETS, Graphs, LaunchOptions, Plan, Setup
from .processes import Record, Step

# A step fails if one of these rows has no time. A peer's failure is only recorded.
_REQUIRED = (OURS, OURS_REPLAYED, "accelerated-host")
# The last layer has kernels of its own, and all others share theirs.
_COMPILED_LAYERS = 2
_OPTIONS_PER_COMPILE_STEP = 4

Build = Callable[[Workload, Settings, bool], Case]


def _host_case(workload: Workload, settings: Settings, training: bool) -> Case:
    case, task = model.case(workload, settings, training), ModelTask(workload, settings, training)
    case.contenders = {
        "host": lambda: host.contender(task, accelerated=False),
        "accelerated-host": lambda: host.contender(task, accelerated=True),
    }
    return case


def _launched_with(options: LaunchOptions, rows: attention.AttentionRows) -> Contender:
    """Our attention under other launch options, checked and then replayed."""
    from graphormer_fast.kernels.attention import launch

    usual = launch._compile_options
    changed = mock.Mock(side_effect=lambda *key: usual(*key) | options._asdict())
    patch = mock.patch.object(launch, "_compile_options", changed)
    eager = patch(rows.ours)()
    if not changed.called:
        raise RuntimeError("the options did not reach the kernels")
    run = cuda_graphs.capture(patch(eager.run), rows.settings.device)
    return dataclasses.replace(eager, run=run, note="sweep", replayed=True)


def _attention_case(
    sweep: list[LaunchOptions], workload: Workload, settings: Settings, training: bool
) -> Case:
    first = Workload(workload.name, workload.batches[:1])
    case = attention.case(first, settings, training)
    rows = attention.AttentionRows(first, settings, training)
    case.contenders |= {str(x): functools.partial(_launched_with, x, rows) for x in sweep}
    return case


@dataclasses.dataclass
class Timings:
    plan: Plan
    device: str
    folder: Path
    """Where the steps leave the workloads for each other."""

    def _save(self, graphs: Graphs) -> None:
        size, count, file = graphs.batch_size, self.plan.batches, graphs.file
        if file is None:
            workload = workloads.synthetic(size, count, median=graphs.median)
        elif file.suffix.lower() in graph_files.SUFFIXES:
            workload = graph_files.load(file, size, count)
        else:
            workload = workloads.from_file(MoleculeFile(file), size, count)
        if len(workload.batches[0]) < size:
            raise ValueError(f"{file} has fewer than the {size} graphs of one batch")
        setup = next(setup for setup in self.plan.models if setup.graphs == graphs)
        settings = Settings(workload.fitted(PRESETS[setup.preset]), torch.device("cpu"))
        workload.ladder(ModelTask(workload, settings, False).config)  # once, for all later steps
        (self.folder / str(graphs)).write_bytes(pickle.dumps(workload))

    def _load(self, setup: Setup, peers: list[str]) -> tuple[Workload, Settings]:
        workload = pickle.loads((self.folder / str(setup.graphs)).read_bytes())
        config, dtype = workload.fitted(PRESETS[setup.preset]), DTYPES[setup.dtype]
        device = torch.zeros(1, device=self.device).device  # with its index, as a batch's has
        # A named backend never falls back, so our rows time the kernels or fail.
        return workload, Settings(config, device, dtype, "triton", peers, self.plan.seconds)

    def _compile(self, build: Build, setup: Setup, names: list[str]) -> None:
        """Fills Triton's and Inductor's caches on disk, by running each row once."""
        torch.set_num_threads(1)
        workload, settings = self._load(setup, names)
        layers = min(settings.config.num_hidden_layers, _COMPILED_LAYERS)
        settings.config = dataclasses.replace(settings.config, num_hidden_layers=layers)
        for training in (True, False):
            case = build(workload, settings, training)
            for name in names:
                try:
                    case.contenders[name]().run()
                except Exception as error:  # the timing meets it again, and reports it
                    print(f"{name}: {error!r}")

    def _time(self, build: Build, setup: Setup, peers: list[str]) -> Iterator[Record]:
        workload, settings = self._load(setup, peers)
        missing = []
        for training in (True, False):
            case = timing.measure(build(workload, settings, training), settings)
            print(table(case, setup.dtype))
            yield case
            rows = [row for row in case["contenders"] if row["name"] not in timed_rows(case)]
            missing += [row for row in rows if row["name"] in _REQUIRED]
        if missing:
            raise SystemExit("; ".join(f"{row['name']}: {row['unavailable']}" for row in missing))

    def preparing(self) -> list[Step]:
        def machine() -> list[Record]:
            return [
                describe_machine(torch.zeros(1, device=self.device).device, torch.float32, "triton")
            ]

        # numba compiles the reference's paths now, and the forked steps inherit them.
        reference.dense_batch(workloads.synthetic(1, 1).batches[0], PRESETS["slim"])
        sources = dict.fromkeys(setup.graphs for setup in self.plan.models)
        steps = [Step(f"load {x}", functools.partial(self._save, x), True) for x in sources]
        return [Step("describe the machine", machine, True), *steps]

    def compiling(self) -> list[Step]:
        def step(name: str, *arguments: Any) -> Step:
            return Step(f"compile {name}", functools.partial(self._compile, *arguments), True)

        plan, swept = self.plan, functools.partial(_attention_case, self.plan.sweep)
        compiled, flex = (["compiled"], ["flex"]) if plan.compiled_peers else ([], [])
        steps = [step(f"model, {x}", model.case, x, [OURS, *compiled]) for x in plan.models]
        steps += [step(f"attention, {x}", swept, x, [OURS, *flex]) for x in plan.attention]
        # Our kernels do not depend on the graphs' sizes, so the first graphs serve for all.
        for setup in (x for x in plan.attention if x.graphs == plan.attention[0].graphs):
            for first in range(0, len(plan.sweep), _OPTIONS_PER_COMPILE_STEP):
                names = list(map(str, plan.sweep[first : first + _OPTIONS_PER_COMPILE_STEP]))
                steps.append(step(f"attention, {setup}, from {names[0]}", swept, setup, names))
        return steps

    def timing(self) -> list[Step]:
        def steps(kind: str, build: Build, setups: list[Setup], *peers: str) -> list[Step]:
            work = functools.partial(self._time, build, peers=list(peers))
            return [Step(f"{kind}, {x}", functools.partial(work, x)) for x in setups]

        plan, swept = self.plan, functools.partial(_attention_case, self.plan.sweep)
        compiled, flex = (["compiled"], ["flex"]) if plan.compiled_peers else ([], [])
        peers = "sdpa", "sdpa-buckets", *compiled, "transformers", "accelerated"
        models = steps("model", model.case, plan.models, *peers)
        hosts = steps("host", _host_case, plan.hosts, "host", "accelerated-host")
        alone = steps("attention", swept, plan.attention, "sdpa", *flex, *map(str, plan.sweep))
        # One of each kind comes first, in case the time runs out.
        return [*models[:1], *hosts[:1], *alone[:1], *models[1:], *hosts[1:], *alone[1:]]
