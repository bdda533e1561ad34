"""Computes a host's function of each pair once per distinct pair.

The traced graph runs on a batch that has one graph of a single node for each relation. So the
host's formula, its names and its further encodings need not be known.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from ..ops.chooser import Route
from ..ops.description import hook_on
from .arguments import NoGain, TreeSpec, Unsupported, flatten_call
from .capture import Probe
from .interning import as_keys, check_ids, intern
from .locality import pair_arrangement
from .replacement import Replacement
from .report import BIAS_TABLE, Status
from .scope import Scope, Table, current_scope
from .signature import GRAPHS, NODES, TOKENS, Signature, arrange, count, pair_signatures, shape_at
from .tracing import Trace, evaluate, name_of

_WIDEST = 64  # floats per pair that are still worth comparing


def is_one_small_graph(tensors: Sequence[Tensor]) -> bool:
    """Numbering its pairs would take longer than the host's own code."""
    return all(x.shape[0] == 1 and x.shape[1] <= 64 for x in tensors if x.dim() > 2)


def _part_read(source: Node, nodes: list[Node]) -> Node:
    """The argument, or its slice if no more is read: some hosts use few of a path's hops."""
    users = [x for x in source.users if x in nodes]
    if len(users) == 1 and name_of(users[0]) == "slice" and users[0].args[2:3] in ((0,), (None,)):
        return _part_read(users[0], nodes) if users[0].args[4:] in ((), (1,)) else source
    return source


class Tabulator:
    """Computes a node of a trace that is a function of each pair. It takes the trace's inputs."""

    def __init__(self, trace: Trace, result: Node, skipped: Sequence[Node] = ()) -> None:
        nodes = trace.needed_for([result], skipped)
        self.axes, self.arrangement = pair_arrangement(trace, result, nodes)
        self.shift = int(TOKENS in self.axes)
        """1 if the result has a row and a column for a VNode."""
        self.function = trace.function_for([result], skipped).call
        self.read = [
            (at, axes, _part_read(trace.inputs[at], nodes).meta["value"].formula)
            for at, axes in enumerate(trace.signature.axes, 1)
            if trace.inputs[at] in nodes and GRAPHS in axes
        ]
        if not self.shift and any(TOKENS in axes for _, axes, _ in self.read):
            raise Unsupported("is no function of each pair")
        strides = result.meta["value"].strides
        self.memory_order = sorted(range(len(strides)), key=lambda at: -strides[at])

    def __call__(self, inputs: Sequence[Any], scope: Scope | None, maker: Any) -> Tensor:
        """The host's padded tensor. Its table goes into the scope, where the layers find it."""
        sizes, tables = inputs[0], self._tables_among(inputs, scope) if maker else {}
        table = self._table(inputs, tables, scope)
        factors, order = shape_at(self.arrangement.factors, sizes), self.arrangement.order
        out = table.rows.index_select(0, table.ids.flatten())
        out = out.view([factors[at] for at in order]).movedim(tuple(range(len(order))), order)
        out = out.reshape(shape_at(self.axes, sizes)).permute(self.memory_order).contiguous()
        out = out.movedim(tuple(range(out.dim())), self.memory_order)
        if scope:
            scope.add_table(table, out, arrange(out, *self.arrangement, sizes), maker)
        return out

    def _tables_among(self, inputs: Sequence[Any], scope: Scope | None) -> dict[int, Table]:
        """The arguments that are another pair function's result."""
        tables = {}
        for at, axes, _ in self.read:
            x = inputs[at]
            is_floats = count(axes, "tokens") and x.is_floating_point()
            if is_floats and scope and (table := scope.table_of(x.reshape(*x.shape[:3], -1))):
                tables[at] = table
            elif x.requires_grad and torch.is_grad_enabled():
                raise NoGain("needs a gradient for each pair")
            elif is_floats and x.shape[3:].numel() > _WIDEST:
                raise NoGain("takes many floats per pair")
        return tables

    def _keys(self, inputs: Sequence[Any], tables: dict[int, Table]) -> Tensor:
        """[graphs, queries, keys, columns] of int64: all that each pair's result depends on.

        With a VNode, the last column is the pair's place from the end in a graph of one node.
        """
        graphs, size, columns = inputs[0][0], inputs[0][1] - 1 + self.shift, []
        for at, axes, formula in self.read:
            part = inputs[at][(..., *map(slice, evaluate(formula, inputs[0])[3:]))]
            lead = 1 + count(axes, "tokens")
            column = tables[at].ids[..., None] if at in tables else as_keys(part, lead)
            columns.append(column if column.dim() == 4 else column[:, None, None])
        widths = [x.shape[3] for x in columns]
        keys = columns[0].new_zeros(
            (graphs, size, size, sum(widths) + self.shift), dtype=torch.int64
        )
        *places, corner = keys.split([*widths, self.shift], 3)
        for (_, axes, _), place, column in zip(self.read, places, columns, strict=True):
            first = self.shift * (NODES in axes)
            place[:, first:, first:].copy_(column)
        if self.shift:
            corner[:, 0].fill_(2)
            corner[:, :, 0].add_(1)
        return keys

    def _relations(
        self, keys: Tensor, inputs: Sequence[Any], scope: Scope | None
    ) -> tuple[Tensor, Tensor]:
        """Each pair's id, and one pair of each id. Both are flat.

        On a GPU it synchronizes once, to count the ids, unless the batch came with a bound.
        """
        given = (inputs[at] for at, _, _ in self.read)
        most, ids = scope.numbering(given) if scope else (None, None)
        rows, size = keys.flatten(0, 2), keys.shape[1]
        if most and ids is not None and not keys.is_cpu and ids.device == keys.device:
            if (ids := ids[:, -size:, -size:]).shape == keys.shape[:3]:
                ids = ids.flatten().int()
                return ids, check_ids(rows, ids, most)
        return intern(rows, most)

    def _table(self, inputs: Sequence[Any], tables: dict[int, Table], scope: Scope | None) -> Table:
        if len(self.read) == len(tables) == 1 and not self.shift:
            ((at, (row, ids)),) = tables.items()
            rows = {at: row}
        else:
            keys = self._keys(inputs, tables)
            (ids, first), size = self._relations(keys, inputs, scope), keys.shape[1]
            ids, row = ids.view(keys.shape[:3]), first // size
            graph, query, key = row // size, row % size, first % size
            # The VNode's -1 picks the last node, on which its result does not depend.
            among_nodes = graph, query - self.shift, key - self.shift
            rows = {}
            for at, axes, _ in self.read:
                where = (
                    among_nodes
                    if NODES in axes
                    else (graph, query, key)[: 1 + count(axes, "tokens")]
                )
                rows[at] = (
                    tables[at].rows[tables[at].ids[where]] if at in tables else inputs[at][where]
                )
        relations = len(rows[self.read[0][0]])
        singles = [(relations, 2, *inputs[0][2:]), *inputs[1:]]
        for at, axes, _ in self.read:
            shape, lead = shape_at(axes, singles[0]), 1 + count(axes, "tokens")
            singles[at] = (
                rows[at]
                .reshape(relations, *[1] * (lead - 1), *shape[lead:])
                .expand(shape)
                .contiguous()
            )
        out = arrange(self.function(*singles)[0], *self.arrangement, singles[0]).flatten(0, 2)
        if self.shift:
            corner = keys.flatten(0, 2)[:, -1].index_select(0, first)
            out = out.index_select(0, torch.arange(3, len(out), 4, device=out.device) - corner)
        return Table(out, ids)

    def test(self, probe: Probe, constants: list[Tensor], expected: Any) -> None:
        """Catches what labels cannot see: constants that differ from pair to pair."""

        def frozen(tensors: Sequence[Tensor]) -> list[Tensor]:
            return [
                x.detach() if at < len(probe.signature.axes) else x for at, x in enumerate(tensors)
            ]

        probe.compare(
            lambda *tensors: self(
                [probe.signature.probe, *frozen(tensors), *constants], None, None
            ),
            lambda *tensors: expected(*frozen(tensors)),
        )


class PairProgram:
    def __init__(self, probe: Probe) -> None:
        # The relations run as many graphs, so a single graph needs their trace too.
        signature = probe.signature
        traces = probe.trace(*[signature._replace(is_single=False)] * signature.is_single)
        if traces[-1].result_spec != (list, None, ((Tensor, 0),)):
            raise Unsupported("returns more than a bias")
        self.condition, self.constants = traces[0].condition, traces[-1].constants
        self.tabulate = Tabulator(traces[-1], traces[-1].results[0])
        self.tabulate.test(probe, self.constants, probe.run_host)


class FastPairs(Replacement):
    """The forward of a module that is a function of each pair."""

    role, build, fewest_tokens = "pairs", PairProgram, 2
    is_table_used = is_result_kept = False

    def signatures(self, spec: TreeSpec, tensors: Sequence[Tensor]) -> list[Signature]:
        return pair_signatures(spec, tensors)

    def status(self, module: nn.Module) -> Status:
        return Status(Route(BIAS_TABLE))

    def __call__(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        spec, tensors = flatten_call(args, kwargs)
        if is_one_small_graph(tensors):
            return forward(*args, **kwargs)
        try:
            program, inputs = self.lookup(module, spec, tensors)
            return program.tabulate(inputs, None if hook_on(module) else current_scope(), self)
        except Unsupported as reason:
            return self.fall_back(reason, forward, args, kwargs)
