// One round of a stable merge sort of positions. sort.py defines Element, and Real to compare in.
#include "common.cuh"

struct Round {
  const Element* values;  // (outer, size, inner), like the two below
  const Index* source;    // sorted in runs of `run` positions; not read in the first round
  Index* target;          // sorted in runs twice as long
  Index outer, size, inner, run, descending;
};

// NaN counts as the largest value.
INLINE bool is_less(Real a, Real b) { return a < b || (a == a && b != b); }

// Each thread moves one position: past all of the neighbouring run that go before it.
KERNEL run(const Round r) {
  Index first = (Index)blockIdx.x * THREADS + threadIdx.x;
  for (Index i = first; i < r.outer * r.size * r.inner; i += (Index)gridDim.x * THREADS) {
    Index place = i / r.inner % r.size, column = i - place * r.inner;
    auto position = [&](Index at) { return r.run == 1 ? at : r.source[column + at * r.inner]; };
    auto value = [&](Index at) {
      return cast<Real, Element>(r.values[column + position(at) * r.inner]);
    };
    auto precedes = [&](Real a, Real b) { return r.descending ? is_less(b, a) : is_less(a, b); };
    Index pair = place - place % (2 * r.run), start = (place / r.run ^ 1) * r.run;
    Index low = start, high = start + r.run < r.size ? start + r.run : r.size;
    Real own = value(place);
    while (low < high) {
      Index middle = (low + high) / 2;
      // Of equal values, those of the earlier run go first.
      bool is_before = start < place ? !precedes(own, value(middle)) : precedes(value(middle), own);
      if (is_before) low = middle + 1;
      else high = middle;
    }
    r.target[column + (pair + place % r.run + low - start) * r.inner] = position(place);
  }
}
