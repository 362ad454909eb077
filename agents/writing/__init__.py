"""A team that researches, writes and reviews an email, then sends it once approved."""
