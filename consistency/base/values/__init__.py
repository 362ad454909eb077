"""How a value is stored (`codec`) and shown (`jsonform`). Nothing here imports Django."""
