"""Text for people to read: on a page, in a notice or in a terminal."""

import re
import unicodedata
from collections.abc import Callable
from datetime import datetime

from django.utils import timezone

NOT_PLAIN_ASCII = re.compile(r"[^\n\t -~]")
# Control and format characters, which hide or reorder text, and the line separators.
UNSEEN = {"Cc", "Cf", "Cs", "Zl", "Zp"}


def visible(text: object) -> str:
    """The text with each invisible character spelt out, for example as ⟨U+200B⟩."""
    return spell_out(str(text), lambda character: f"⟨U+{ord(character):04X}⟩")


def shortened(text: str, longest: int) -> str:
    """Django's `truncatechars` looks at each character in Python, which slows a long list."""
    return text if len(text) <= longest else f"{text[:longest]}\N{HORIZONTAL ELLIPSIS}"


def exact_time(moment: datetime | None) -> str:
    return f"{timezone.localtime(moment):%Y-%m-%d %H:%M:%S %Z}" if moment else "\N{EN DASH}"


def spell_out(text: str, spell: Callable[[str], str]) -> str:
    def shown(match: re.Match[str]) -> str:
        return spell(match[0]) if unicodedata.category(match[0]) in UNSEEN else match[0]

    return NOT_PLAIN_ASCII.sub(shown, text)
