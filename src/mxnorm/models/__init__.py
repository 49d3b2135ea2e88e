"""Converting whole models."""
