"""Calls to the model, guard and simulation after the scan. Checks convert results to verdicts."""
