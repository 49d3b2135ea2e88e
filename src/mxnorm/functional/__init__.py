"""The public functions, their autograd rules and their handling of DTensors."""
