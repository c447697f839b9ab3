"""The stored formats, their store and approval. Nothing here imports MAPIE or pytest."""
