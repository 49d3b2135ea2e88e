"""The norms: device functions for the row statistic and the norm weight, and the backward pass."""
