"""Reads and predicts each table of a spec, and reduces its batches. Verdicts come later."""
