"""Books a hotel, once an operator has approved the price."""
