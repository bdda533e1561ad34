"""The library behind `graphormer-fast bench`. It is internal.

A stage turns a workload into a `Case`, `timing.measure` checks and times the case's contenders,
and `reports` presents the results. A peer is a contender that is not this package.
"""
