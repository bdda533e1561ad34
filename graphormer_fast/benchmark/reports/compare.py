"""Two saved reports, side by side."""

from pathlib import Path

from .files import read_json
from .tables import Result, conditions, figure, graphs_of, row, title

_IDENTITY = ("stage", "work", "shape", "workload", "heads")
_MACHINE = ("hardware", "threads", "backend", "instruction_set")
_COLUMNS = ("before, ms", "spread", "after, ms", "spread", "speed-up")


def _is_same(one: Result, other: Result) -> bool:
    return all(one[key] == other[key] for key in _IDENTITY if key in one and key in other)


def _cells(before: Result, after: Result) -> tuple[list[str], str]:
    cells, notes = [], []
    for when, result in (("before", before), ("after", after)):
        cells += [figure(result.get("median_ms")), figure(result.get("spread"), ".0%")]
        if "median_ms" not in result:
            notes.append(f"{when}: {result.get('unavailable', 'not run')}")
    if notes:
        return [*cells, "-"], "; ".join(notes)
    ratio = before["median_ms"] / after["median_ms"]
    if max(ratio, 1 / ratio) - 1 <= (before["spread"] + after["spread"]) / 2:
        verdict = "within the spread"
    else:
        verdict = "faster" if ratio > 1 else "SLOWER"
    if before["note"] != after["note"]:
        verdict += f" (was: {before['note'] or 'plain'}; is: {after['note'] or 'plain'})"
    return [*cells, f"{ratio:.2f}"], verdict


def _table(before: Result, after: Result, dtypes: list[str]) -> list[str]:
    cases = (before, after)
    old, new = (
        "; ".join([graphs_of(c), *conditions(c, d)]) for c, d in zip(cases, dtypes, strict=True)
    )
    lines = ["", f"{title(after)}; {new}"]
    if old != new:
        lines.append(f"  NOT THE SAME WORK: before, it was {old}")
    was, now = ({result["name"]: result for result in case["contenders"]} for case in cases)
    width = max(map(len, was | now))
    lines.append(row("", width, _COLUMNS))
    return lines + [row(n, width, *_cells(was.get(n, {}), now.get(n, {}))) for n in was | now]


def _read(path: Path) -> Result:
    try:
        report = read_json(path)
        _compare(report, report)  # finds a missing or mistyped key while the file is known
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a report from bench --json: {cause}") from None
    return report


def _compare(before: Result, after: Result) -> list[str]:
    lines = ["speed-up is the time before over the time after, so above 1 is faster"]
    for key in _MACHINE:
        old, new = before["machine"][key], after["machine"][key]
        if old != new:
            lines.append(f"NOT THE SAME MACHINE: {key} was {old}, and is {new}")
    left, added = list(before["cases"]), []
    for case in after["cases"]:
        if (match := next((old for old in left if _is_same(old, case)), None)) is None:
            added.append(case)
            continue
        left.remove(match)
        lines += _table(match, case, [before["dtype"], after["dtype"]])
    for when, cases in (("before", left), ("after", added)):
        lines += [f"\nonly {when}: {title(case)}; {graphs_of(case)}" for case in cases]
    return lines


def compare(before: Path, after: Path) -> str:
    reports = _read(before), _read(after)
    if not any(_is_same(old, new) for old in reports[0]["cases"] for new in reports[1]["cases"]):
        raise ValueError(f"{before} and {after} share no case: compare runs with the same flags")
    return "\n".join(_compare(*reports))
