import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def code_in(page, language="python", under=""):
    """The page's blocks of code, or those of the section whose heading starts with `under`."""
    text = (ROOT / page).read_text()
    if under:
        text = text.split(f"\n## {under}")[1].split("\n## ")[0]
    blocks = re.findall(rf"(?s)```{language}\n(.*?) *```", text)
    return [textwrap.dedent(block) for block in blocks]
