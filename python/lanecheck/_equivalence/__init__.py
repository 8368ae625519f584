"""Checks any kernel against a PyTorch or NumPy reference. Only `api` may be imported without PyTorch."""
