"""Direct convolution, dense or depthwise, of channels-last float32 images.

The result's pixels are cut into `patches`, within which every pixel meets the same taps, and the
filters into `panels` that are a few vectors wide. A tile of a few pixels by one panel is summed in
registers. The forward pass and the data's gradient (`convolve`) run these loops in each thread:

    for a chunk of panels that fits in cache:
        for a group of samples, for a patch, for a block of its pixels:
            list the addresses of the pixels and of the taps
            for a strip of 4 to 8 pixels, for a panel of the chunk:
                for a tap, for a channel:
                    tile[pixel, filter] += source[pixel + tap, channel] * w[tap, channel, filter]
                apply the epilogue to the tile, and store it

The filter's `gradient` sums over pixels, so there a tile is a few rows of the filter by one panel:

    for a group of samples, for a patch, for a block of its pixels:
        for a panel, for a strip of (tap, channel) rows:
            for a pixel of the block:
                tile[row, filter] += source[pixel + tap, channel] * dy[pixel, filter]
            add the tile to this thread's copy of the gradient
    once all threads are done, add up their copies

A depthwise convolution has no loop over channels: each lane reads its own.
"""
