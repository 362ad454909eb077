"""Graphs that only Interlock can run."""

from graphs import Counter, in_a_row, increment

from consistency import pure_node

plain = in_a_row(Counter, [increment] * 10)
pure = in_a_row(Counter, [increment, *[pure_node(increment)] * 8, increment])
