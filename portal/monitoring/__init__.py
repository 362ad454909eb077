"""The figures behind the admin's monitoring pages, `/metrics` and `/ready`, and JSON logs."""
