"""Convolutions on channels-last float32 images, with any map applied to the result in registers."""
