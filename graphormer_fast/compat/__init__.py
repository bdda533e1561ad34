"""Drop-in replacements for the code of Graphormer's hosts. No host is imported."""
