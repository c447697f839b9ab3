"""File resolution, file hashes and table readers. This package contains no statistics."""
