"""Trains models on a table of molecules. `run.train` is the entry point.

`dataset` reads the table, with `labels` and `splits`. `trainer` takes one step and `epochs` all of
them, as `options` says. `report` writes the scores, the predictions and the plots.
"""
