"""The format of a run's folder. Only `checkpoint.py` and `folder.py` import torch."""
