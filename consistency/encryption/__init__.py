"""Optional encryption of what is stored. See docs/reference/encryption.md."""
