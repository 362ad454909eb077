# `make up ARGS="--port 9000"` and `make test ARGS="-k locks"` pass options on.
BIN := .venv/bin

.PHONY: up test lint

# With `exec`, the signals that make passes on reach `interlock` and not a shell in between.
up:
	@scripts/setup run
	@exec $(BIN)/interlock up --demo $(ARGS)

test:
	@scripts/setup test
	@$(MAKE) --no-print-directory lint
	exec $(BIN)/pytest $(ARGS)

lint:
	@scripts/setup lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
