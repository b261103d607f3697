"""Accelerators. The logic is written once; cuda.py, mlu.py and xpu.py hold only vendor facts."""
