"""What the overview, Prometheus and log collectors are told."""
