"""The features that only some runs need. `train/assembly.py` names them, and none imports another."""
