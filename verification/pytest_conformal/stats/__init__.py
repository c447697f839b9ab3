"""Pure statistical functions, with no dependency on files, specs or pytest."""
