def to_named_inputs(matrix):
    """Return the columns of `matrix` as inputs named u, v, w and so on."""
    return dict(zip("uvwxyzpqrs", matrix.T, strict=False))
