"""Applies trained models to molecules.

`predictor` does so in memory, and `screening` for files, in chunks that survive a kill.
`workers` spreads the chunks over processes or a Dask cluster.
"""
