"""Convolution at stride 1 by Winograd's F(4, 3), of channels-last float32 images.

A tile is 4x4 results of a 3x3 filter (`tiles_2d`), or 4 results of a 1-D one (`tiles_1d`). The
`transforms` turn a tile's pixels and the filter into values at 36 or 6 positions, and at each
position the convolution is a matrix product. The forward pass and the data's gradient (`convolve`)
run these loops:

    for a block of tiles that fits in cache:
        for a tile: inputs[position, tile, channel] = transform(its pixels)
        for a tile: list the results that the `guard` wants computed directly
        for a position: outputs[position] = inputs[position] @ weight[position]
        for a tile: transform its outputs back, apply the epilogue, and store all but those results
        compute the listed results directly, apply the epilogue, and store them

The filter's `gradient` transforms the result's gradient in place of the filter:

    for a block of tiles:
        transform the tiles of the source into inputs, and those of dy into outputs
        for a position: sums[position] += inputs[position].T @ outputs[position]
    add up the workers' sums, transform them back, and check them

`grid` brings larger filters, dilations and volumes to these two kinds of tile, and `blocks` says
how the workers divide the loops.
"""
