"""Everything that relies on LangGraph's private names or formats, so upgrades break only here."""
