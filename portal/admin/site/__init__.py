"""What surrounds every page: the ASGI handler, the middleware, the sidebar and the look."""
