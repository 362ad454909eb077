"""The graph audit: reads graphs and their code, and runs no node."""
