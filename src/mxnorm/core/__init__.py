"""Formats, norms, recipes, layouts, QTensor and problem descriptors. Nothing here launches a kernel."""
