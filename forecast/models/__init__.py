"""The demand models, each of which implements `forecast.windows.Model`.

This module imports none of them, so that PyTorch, scikit-learn and Numba load only when a model needs them.
"""
