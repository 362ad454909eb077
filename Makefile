# `make up ARGS="--port 9000"` and `make test ARGS="-k locks"` pass options on.
BIN := .venv/bin

.PHONY: bench wide up test pytest soak chaos backfill lint

# With `exec`, the signals that make passes on reach `interlock` and not a shell in between.
up:
	@scripts/setup run
	@exec $(BIN)/interlock up --demo $(ARGS)

test:
	@scripts/setup test
	@exec $(MAKE) --no-print-directory --jobs 2 lint pytest

# More processes than cores, since many tests wait for a lease or a heartbeat.
pytest:
	exec $(BIN)/pytest -n 4 $(ARGS)

# The tests that are too slow for every run. They print what they measure.
soak:
	@scripts/setup test
	exec $(BIN)/pytest -m soak --no-shortcuts -rP --show-capture=stdout $(ARGS)

# Runs under random faults, judged by an independent checker. See docs/development.md.
chaos:
	@scripts/setup test
	exec $(BIN)/python -m tests.chaos $(ARGS)

# 50,000 paused threads, migrated under load with a kill midway. See docs/development.md.
backfill:
	@scripts/setup test
	exec $(BIN)/pytest -m soak --no-shortcuts -rP --show-capture=stdout tests/versions/test_backfill_at_scale.py

lint:
	@scripts/setup lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Beside Aegra, which gets an environment of its own. See docs/explanation/performance.md.
bench:
	@scripts/setup bench
	exec $(BIN)/python -m benchmarks --aegra .bench $(ARGS)

# Every route, page and command, on a small and on a large database. See docs/explanation/performance.md.
wide:
	@scripts/setup test
	exec $(BIN)/python -m benchmarks.wide $(ARGS)
