"""What surrounds every page: the way in, the middleware, the sidebar and the look."""
