// Adaptive average pooling or its gradient, on arrays that are (outer, three spatial axes, inner).
// adaptive_pooling.py defines the types Source, Target and Real, and GRADIENT.
#include "common.cuh"

struct Pooling {
  const Source* source;
  Target* target;
  Index outer, from[3], to[3], inner;
};

// Which of `size` pixels lie in window i of `count`. With the two swapped, the same formula
// tells which windows hold pixel i. So both passes only read, and need no atomics.
INLINE Index start(Index i, Index size, Index count) { return i * size / count; }
INLINE Index stop(Index i, Index size, Index count) { return ((i + 1) * size + count - 1) / count; }
INLINE Index length(Index i, Index size, Index count) {
  return stop(i, size, count) - start(i, size, count);
}

KERNEL run(const Pooling p) {
  Index total = p.outer * p.to[0] * p.to[1] * p.to[2] * p.inner;
  Index first = (Index)blockIdx.x * THREADS + threadIdx.x;
  for (Index i = first; i < total; i += (Index)gridDim.x * THREADS) {
    Index outer = i / p.inner, low[3], high[3], pixels = 1;
    UNROLLED for (int axis = 2; axis >= 0; --axis) {
      Index at = outer % p.to[axis];
      outer /= p.to[axis];
      low[axis] = start(at, p.from[axis], p.to[axis]);
      high[axis] = stop(at, p.from[axis], p.to[axis]);
      pixels *= high[axis] - low[axis];
    }
    double sum = 0;
    for (Index z = low[0]; z < high[0]; ++z)
      for (Index y = low[1]; y < high[1]; ++y)
        for (Index x = low[2]; x < high[2]; ++x) {
          if (GRADIENT)
            pixels = length(z, p.to[0], p.from[0]) * length(y, p.to[1], p.from[1]) *
                     length(x, p.to[2], p.from[2]);
          Index at = ((outer * p.from[0] + z) * p.from[1] + y) * p.from[2] + x;
          sum += (double)cast<Real, Source>(p.source[at * p.inner + i % p.inner]) / pixels;
        }
    p.target[i] = cast<Target, Real>((Real)sum);
  }
}
