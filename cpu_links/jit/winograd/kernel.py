"""The kernel: transforming filters, convolving, and the filter's gradient.

Transformed data is (36, tiles in a block, channels); a transformed filter is (36, channels,
filters), from (3, 3, channels, filters). All offsets here are in bytes.
"""

from typing import Any

import numpy as np

from cpu_links.jit.launch import barrier, call_c, device_function, inlined, job_type, share, team
from cpu_links.jit.simd import LANES, get, if_positive, maximum, pointer, prefetch, put, splat
from cpu_links.jit.winograd import transforms

TRANSFORM_FILTER, CONVOLVE, FILTER_GRADIENT = range(3)
JOB = job_type(
    "task batch height width channels out_height out_width filters top left block flip "
    "source result weight bias residual rectifies "
    # Each worker has `stride` bytes of scratch, with these offsets in it, and a row of `matmuls`.
    "workers scratch stride inputs outputs sums execute matmuls status",
    "slope",
)
VECTOR = 4 * LANES
# The start of a worker's scratch: a half-transformed tile, then a vector of zeros for padding.
ZEROS = 36 * VECTOR
HEADER = ZEROS + VECTOR


@device_function
def _get6(at: int, step: int) -> Any:
    first = get(at), get(at + step), get(at + 2 * step)
    return (*first, get(at + 3 * step), get(at + 4 * step), get(at + 5 * step))


@device_function
def _put6(at: int, step: int, values: Any) -> None:
    put(at, values[0])
    put(at + step, values[1])
    put(at + 2 * step, values[2])
    put(at + 3 * step, values[3])
    put(at + 4 * step, values[4])
    put(at + 5 * step, values[5])


@device_function
def _pixel(line: Any, column: int) -> Any:
    """A line is its address, its width (0 for one outside the image), a pixel's size, and zeros."""
    at, width, step, zeros = line
    return get(at + column * step if np.uint64(column) < np.uint64(width) else zeros)


@device_function
def _lookahead(job: Any, first: int, of_output: bool, depth: int) -> Any:
    """Where the next transform will start in memory, and how far to fetch for each row done now.

    The transforms wait on memory and the matmul does not touch it, so each fetches for the other.
    """
    tiles = ((job.out_height + 3) // 4) * ((job.out_width + 3) // 4)
    if of_output:
        start, size = job.result, 4 * job.out_height * job.out_width * job.filters
    else:
        start, size = job.source, 4 * job.height * job.width * job.channels
    return start + first * size // tiles, size * LANES // (tiles * depth * 6) + 1


@device_function
def _fetch(cursor: int, nbytes: int) -> int:
    for line in range(cursor + 63 & -64, cursor + nbytes, 64):
        prefetch(line)
    return cursor + nbytes


@device_function
def _gather(job: Any, own: int, first: int, last: int, of_output: bool) -> None:
    """Transforms a block of tiles of the source or, for the filter's gradient, of the result."""
    if of_output:
        image, height, width, depth = job.result, job.out_height, job.out_width, job.filters
        target, size, top, left = own + job.outputs, 4, 0, 0
    else:
        image, height, width, depth = job.source, job.height, job.width, job.channels
        target, size, top, left = own + job.inputs, 6, job.top, job.left
    across, down = (job.out_width + 3) // 4, (job.out_height + 3) // 4
    step, plane, zeros = 4 * depth, 4 * depth * job.block, own + ZEROS
    cursor, ahead = _lookahead(job, last if of_output else first, not of_output, depth)
    for index in range(job.block):
        tile = first + index
        strip, x = tile // across, tile % across * 4 - left
        sample, y = strip // down, strip % down * 4 - top
        rows = height if tile < last else 0  # the last block is filled up with zeros
        for lane in range(0, step, VECTOR):
            for i in range(size):
                at = image + (sample * height + y + i) * width * step + lane
                line = at, width if 0 <= y + i < rows else 0, step, zeros
                d0, d1 = _pixel(line, x), _pixel(line, x + 1)
                d2, d3 = _pixel(line, x + 2), _pixel(line, x + 3)
                if of_output:
                    values = transforms.from_output(d0, d1, d2, d3)
                else:
                    d4, d5 = _pixel(line, x + 4), _pixel(line, x + 5)
                    values = transforms.from_input(d0, d1, d2, d3, d4, d5)
                _put6(own + i * VECTOR, 6 * VECTOR, values)
            for j in range(6):
                cursor = _fetch(cursor, ahead)
                d0, d1, d2, d3, d4, d5 = _get6(own + 6 * j * VECTOR, VECTOR)
                if of_output:
                    values = transforms.from_output(d0, d1, d2, d3)
                else:
                    values = transforms.from_input(d0, d1, d2, d3, d4, d5)
                _put6(target + j * plane + index * step + lane, 6 * plane, values)


@device_function
def _emit(post: Any, offset: int, value: Any) -> None:
    result, residual, bias, rectifies, slope = post
    value += bias
    if residual:
        value += get(residual + offset)
    if rectifies:
        value = if_positive(value, value, value * slope) if slope else maximum(value, 0.0)
    put(result + offset, value)


@device_function
def _scatter(job: Any, own: int, first: int, last: int) -> None:
    height, width, step = job.out_height, job.out_width, 4 * job.filters
    across, down, plane = (width + 3) // 4, (height + 3) // 4, step * job.block
    cursor, ahead = _lookahead(job, last, False, job.filters)
    for tile in range(first, last):
        strip, x = tile // across, tile % across * 4
        sample, y = strip // down, strip % down * 4
        products = own + job.outputs + (tile - first) * step
        for lane in range(0, step, VECTOR):
            bias = get(job.bias + lane if job.bias else own + ZEROS)
            post = job.result, job.residual, bias, job.rectifies, job.slope
            for j in range(6):
                cursor = _fetch(cursor, ahead)
                values = transforms.to_output(_get6(products + j * plane + lane, 6 * plane))
                put(own + j * VECTOR, values[0])
                put(own + (6 + j) * VECTOR, values[1])
                put(own + (12 + j) * VECTOR, values[2])
                put(own + (18 + j) * VECTOR, values[3])
            for i in range(min(4, height - y)):
                values = transforms.to_output(_get6(own + 6 * i * VECTOR, VECTOR))
                offset = ((sample * height + y + i) * width + x) * step + lane
                _emit(post, offset, values[0])
                if x + 1 < width:
                    _emit(post, offset + step, values[1])
                if x + 2 < width:
                    _emit(post, offset + 2 * step, values[2])
                if x + 3 < width:
                    _emit(post, offset + 3 * step, values[3])


@device_function
def _transform_filter(job: Any, own: int, offset: int) -> None:
    plane = 4 * job.channels * job.filters
    # The data's gradient is a convolution with the filter turned by half a circle.
    at, step = (job.source + 8 * plane, -plane) if job.flip else (job.source, plane)
    for i in range(3):
        row = at + 3 * i * step + offset
        values = transforms.from_filter(get(row), get(row + step), get(row + 2 * step))
        _put6(own + i * VECTOR, 3 * VECTOR, values)
    for j in range(6):
        row = own + 3 * j * VECTOR
        values = transforms.from_filter(get(row), get(row + VECTOR), get(row + 2 * VECTOR))
        _put6(job.result + j * plane + offset, 6 * plane, values)


@device_function
def _collect_gradient(job: Any, own: int, offset: int) -> None:
    plane = 4 * job.channels * job.filters
    for position in range(36):
        total = get(own + ZEROS)
        for worker in range(job.workers):
            total += get(job.scratch + worker * job.stride + job.sums + position * plane + offset)
        put(own + position * VECTOR, total)
    for j in range(6):
        at = own + j * VECTOR
        values = transforms.to_filter(_get6(at, 6 * VECTOR))
        put(at, values[0])
        put(at + 6 * VECTOR, values[1])
        put(at + 12 * VECTOR, values[2])
    for i in range(3):
        at = job.weight + 3 * i * plane + offset
        values = transforms.to_filter(_get6(own + 6 * i * VECTOR, VECTOR))
        put(at, values[0])
        put(at + plane, values[1])
        put(at + 2 * plane, values[2])


@inlined
def _multiply_tiles(job: Any, worker: int, own: int) -> None:
    is_gradient = job.task == FILTER_GRADIENT
    if is_gradient:
        for offset in range(0, 36 * 4 * job.channels * job.filters, VECTOR):
            put(own + job.sums + offset, get(own + ZEROS))
    tiles = job.batch * ((job.out_height + 3) // 4) * ((job.out_width + 3) // 4)
    first, end = share(tiles, worker, job.workers)
    matmul = pointer(job.matmuls + 32 * worker, 0)
    while first < end:
        last = min(first + job.block, end)
        for side in range(1 + is_gradient):
            _gather(job, own, first, last, side == 1)
        status = call_c(job.execute, (matmul[0], matmul[1], matmul[2], matmul[3]))
        if status:
            job.status = status
        if not is_gradient:
            _scatter(job, own, first, last)
        first = last


@inlined
def run(job: Any, like: Any) -> None:
    thread, threads = team(job)
    if job.task != TRANSFORM_FILTER:
        for worker in range(thread, job.workers, threads):
            own = job.scratch + worker * job.stride
            put(own + ZEROS, splat(np.float32(0)))
            _multiply_tiles(job, worker, own)
    if job.task == CONVOLVE:
        return
    barrier(job)
    own = job.scratch + thread * job.stride
    first, last = share(job.channels * job.filters // LANES, thread, threads)
    for vector in range(first, last):
        if job.task == TRANSFORM_FILTER:
            _transform_filter(job, own, vector * VECTOR)
        else:
            _collect_gradient(job, own, vector * VECTOR)
