"""The implementation of `mxnorm bench`.

A *case* is an operation with its shape and options. A *provider* is a callable that implements a case, as in
`triton.testing`. A *baseline* is a provider that mxnorm's providers are compared with.
"""
