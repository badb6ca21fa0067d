"""Measures what faults and resizes cost rtj and its peers, side by side on one sandbox.

A *way* is one means of keeping a job running: rtj, torchrun, ft_launcher, or recreating the pods.
"""
