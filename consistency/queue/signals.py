from django.dispatch import Signal

# A run of `graph_id` can be claimed. Sent after the commit, on an event loop: do not block.
run_ready = Signal()
