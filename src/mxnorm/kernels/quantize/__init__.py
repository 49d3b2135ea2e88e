"""The quantisation pipeline: load -> input transform -> encode -> store in a layout.

plan.py chooses one of three grids for a `QuantizeProblem`:

    rowwise.py      a CTA holds whole rows, for a norm or a scale for each row
    blockwise.py    a CTA holds any run of blocks, where nothing is reduced along a row
    tile_2d.py      a CTA holds a 2-D tile, for column-wise copies and square blocks

Each has its tilings and launches in the `_plan.py` file beside it, and calls the same stages: transforms.py,
encoding.py and outputs.py.

gated_gradients.py computes three 2-D tiles from one read of a gated activation's inputs, and gives each to the stages
of tile_2d.py.
"""
