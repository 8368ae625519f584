"""Emulation and capture of Triton's launches, and emulation of FlyDSL's.

Only `session`, `results` and `devices` may be imported where PyTorch and Triton are not installed.
"""
