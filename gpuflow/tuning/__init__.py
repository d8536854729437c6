"""Experiments on a cluster: sweeps, the distribution of chunks, and calibration."""
