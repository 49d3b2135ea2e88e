"""The implementation of `mxnorm train` and `mxnorm compare`."""
