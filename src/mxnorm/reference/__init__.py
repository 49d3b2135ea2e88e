"""The plain-PyTorch back end. It defines the values, and is the CPU path."""
