"""Each module here is a workload, found by its presence. It has three functions:

- `build()` returns its graph. Import the product inside it, so that the checker does not.
- `async play(client)` is what clients do on one new thread.
- `check(thread)` yields `(kind, detail)` for each violation in that thread's evidence.

A thread that was in use while commits were lost is judged by fewer rules. A workload may add
`async recover(client)` and `check_set_back(thread)` for those.
"""

import importlib
import pkgutil


def workloads():
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}") for name in names}
