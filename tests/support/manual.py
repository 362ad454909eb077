import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def code_in(page, language="python"):
    blocks = re.findall(rf"(?s)```{language}\n(.*?) *```", (ROOT / page).read_text())
    return [textwrap.dedent(block) for block in blocks]
