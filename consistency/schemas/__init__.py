"""What can be learnt from a graph's code: its types, questions, reads and pure nodes."""
