"""Where the files that ship with Interlock are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds them inside this package, and a checkout beside it.
_ROOT = _PACKAGE if (_PACKAGE / "agents" / "langgraph.json").exists() else _PACKAGE.parent

AGENTS = _ROOT / "agents"
TEMPLATES = _ROOT / "templates"
