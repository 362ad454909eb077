"""Copying, pruning, archiving, exporting, importing and erasing threads."""
