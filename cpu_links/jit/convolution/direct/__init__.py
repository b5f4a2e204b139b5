"""Direct convolution of channels-last float32 images: dense, grouped or depthwise.

The result's pixels are cut into `patches`, within which every pixel meets the same taps, and each
group's filters into panels that are a few vectors wide. A tile of a few pixels by one panel is
summed in registers. A piece of the forward pass or of the data's gradient (`convolve`) has a chunk
of panels that fits in cache, and a part of the pixels:

    for a few samples, for a patch, for a block of its pixels:
        list the addresses of the pixels and of the taps
        for a strip of 4 to 8 pixels, for a panel of the chunk:
            for a tap, for a channel of the panel's group:
                tile[pixel, filter] += source[pixel + tap, channel] * w[tap, channel, filter]
            apply the epilogue to the tile, and store it

The filter's `gradient` sums over pixels, so there a tile is a few rows of the filter by one panel:

    for a few samples, for a patch, for a block of its pixels:
        for a panel, for a strip of (tap, channel) rows:
            for a pixel of the block:
                tile[row, filter] += source[pixel + tap, channel] * dy[pixel, filter]
            add the tile to the copy of the gradient that belongs to this part of the pixels
    in a second launch, add up the copies

A depthwise convolution has no loop over channels: each lane reads its own. Groups of 2, 4 or 8
channels share a vector likewise, and a shuffle gives each lane the channels of its group in turn.
"""
