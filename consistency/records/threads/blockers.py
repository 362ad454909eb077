"""Subqueries for what keeps a thread from simply going idle when its run ends."""

OPEN_EFFECTS = "SELECT FROM consistency_effectuse WHERE thread_id = %(thread)s AND is_open"
FIRST_UNKNOWN = """
SELECT name FROM consistency_effectuse AS use
JOIN consistency_effect AS effect ON effect.id = effect_id
WHERE use.thread_id = %(thread)s AND is_open AND effect.status = 'unknown' ORDER BY use.id LIMIT 1
"""
DUE_EFFECTS = "SELECT FROM consistency_dueeffect WHERE thread_id = %(thread)s AND closed_at IS NULL"
