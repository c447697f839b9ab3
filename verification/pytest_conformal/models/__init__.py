"""Load and call user models (ONNX, estimators, functions) and guards.

Serving imports `functions` and `guards`, so this module must not import its submodules.
"""
