"""One reader per file format. Each has `columns`, and yields `Row`s as often as it is asked."""
