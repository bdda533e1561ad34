"""From files of molecules to trained models and predictions.

`chem` turns a molecule into a graph, `io` reads and writes tables, `predict` applies models to
them, and `train` makes the models. Each imports only from those before it.
"""
