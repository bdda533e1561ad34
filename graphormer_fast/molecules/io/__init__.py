"""Readers and writers for tables of molecules. `files.MoleculeFile` chooses the reader."""
