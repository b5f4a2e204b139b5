// Moves values between a table and rows of it: see hetu_bn/kernels/take.py.
// take.py defines Element, Real for arithmetic on it, TAKES, ADDS, TAPS and PER_ELEMENT.
#include "common.cuh"

struct Move {
  Element* table;
  Element* rows;
  const Index* positions;
  const Real* weights;
  Index outer, size, picks, inner;
  Index parts;  // how many threads share one column of the table, or of the rows
};

// A template, so that only the branch in use has to compile for the element type.
template <class T>
INLINE void move(const Move& m, T* column, T* rows, Index outer, Index part, Index inner) {
  if constexpr (ADDS) {
    // A thread owns its part of the column and looks through all rows, so no sum needs atomics.
    Index low = m.size * part / m.parts, high = m.size * (part + 1) / m.parts;
    for (Index position = low; position < high; ++position) column[position * m.inner] = 0;
    for (Index pick = 0; pick < m.picks; ++pick) {
      Index at = (outer * m.picks + pick) * m.inner + inner;
      UNROLLED for (int tap = 0; tap < (TAPS ? TAPS : 1); ++tap) {
        Index entry = PER_ELEMENT ? at : TAPS ? pick * TAPS + tap : pick;
        Index position = m.positions[entry];
        if (low <= position && position < high)
          column[position * m.inner] += TAPS ? rows[at] * m.weights[entry] : rows[at];
      }
    }
  } else {
    Index at = (outer * m.picks + part) * m.inner + inner;
    if constexpr (TAPS > 0) {
      Real sum = 0;
      UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
        Index entry = part * TAPS + tap;
        sum += cast<Real, T>(column[m.positions[entry] * m.inner]) * m.weights[entry];
      }
      rows[at] = cast<T, Real>(sum);
    } else if constexpr (TAKES) {
      rows[at] = column[m.positions[PER_ELEMENT ? at : part] * m.inner];
    } else {
      column[m.positions[PER_ELEMENT ? at : part] * m.inner] = rows[at];
    }
  }
}

KERNEL run(const Move m) {
  Index first = (Index)blockIdx.x * THREADS + threadIdx.x;
  for (Index i = first; i < m.outer * m.parts * m.inner; i += (Index)gridDim.x * THREADS) {
    Index row = i / m.inner, outer = row / m.parts, inner = i % m.inner;
    move(m, m.table + outer * m.size * m.inner + inner, m.rows, outer, row % m.parts, inner);
  }
}
