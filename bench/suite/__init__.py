"""The modules of speed.py. Only `rows`, `workers` and `report` load without PyTorch."""
