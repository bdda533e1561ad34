"""Readers and writers for tables of molecules. `files.MoleculeFile` chooses the reader.

A reader has `columns`, the names of the columns, and yields `Row`s each time it is iterated.
"""
