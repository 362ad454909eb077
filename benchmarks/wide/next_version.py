"""The graph `nested` after a deploy, for the `state` commands."""

from benchmarks.graphs import nested
from consistency import ConvertField, versioned

graph = versioned(nested, migrations={1: [ConvertField("n", lambda n: n * 100)]})
