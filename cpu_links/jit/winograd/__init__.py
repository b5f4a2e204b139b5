"""3x3 convolution at stride 1 by Winograd's F(4x4, 3x3): a quarter of the multiplications.

Each thread transforms a block of tiles, has oneDNN's matmul multiply it while it is in cache, and
transforms the product back. Images are float32 and channels-last.
"""
