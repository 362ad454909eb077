"""Optional encryption of what is stored. See docs/encryption.md."""
