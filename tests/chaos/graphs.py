"""What the web and worker processes load: each workload's graph, under the workload's name."""

import importlib
import importlib.util
import os

from tests.chaos.workloads import workloads

# The processes of release 0.1.0 load this file too, and have other modules.
if (guard := os.environ.get("CHAOS_WITHOUT")) and importlib.util.find_spec("consistency.base"):
    getattr(importlib.import_module("tests.chaos.without"), f"remove_{guard.replace('-', '_')}")()

globals().update({name: workload.build() for name, workload in workloads().items()})
