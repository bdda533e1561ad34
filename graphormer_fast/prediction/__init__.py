"""From a file of molecules to a file of predictions, in bounded memory. Internal."""
