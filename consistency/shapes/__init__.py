"""Describing a graph: its fields, nodes and questions."""
