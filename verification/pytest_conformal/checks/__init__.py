"""One module for each check. Each implements `base.Check` and imports no other check."""
