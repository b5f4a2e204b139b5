// Batch norm and its derivatives are each three kernels over a tensor seen as (outer, channels,
// inner): `reduce` leaves float64 partial sums, `finish` turns them into a few coefficients for
// each channel, and `apply` uses those on every element. No atomics, so results are repeatable.
//
// A thread moves packs of WIDTH elements, and each lane of its packs stays in one channel.
// With PLANES a block has one channel. Without, the tensor is a matrix of `outer` rows, and a
// block has `across` packs of its columns. Either way gridDim.y blocks share the same channels.
#include "common.cuh"

struct Tiling {
  Index outer, channels, inner, across, terms;
  Doubles partials;
  Reals coefficients;
};

#define UNROLLED _Pragma("unroll")
#define EACH_LANE UNROLLED for (int lane = 0; lane < WIDTH; ++lane)

struct alignas(sizeof(Element) * WIDTH) Pack {
  Element lanes[WIDTH];
  INLINE Real operator[](int lane) const { return widen(lanes[lane]); }
  INLINE void set(int lane, Real value) { put(lanes[lane], value); }
};

INLINE Pack load(In array, Index at) { return *(const Pack*)(array + at); }

// By way of an intrinsic, or the compiler splits some of these stores into one for each lane.
template <int BYTES> struct Words;
template <> struct Words<16> { uint4 all; };
template <> struct Words<8> { uint2 all; };
template <> struct Words<4> { unsigned all; };
template <> struct Words<2> { unsigned short all; };

INLINE void store(Out array, Index at, const Pack& pack) {
  Words<sizeof pack> words;
  memcpy(&words, &pack, sizeof pack);
  __stwb((decltype(words.all)*)(array + at), words.all);
}

INLINE Index first_column(const Tiling& t) {
  return (blockIdx.x * t.across + (threadIdx.x & (t.across - 1))) * WIDTH;
}

// Whether this thread lies beyond the matrix. It still has to meet its block's barriers.
INLINE bool idle(const Tiling& t) { return !PLANES && first_column(t) >= t.channels * t.inner; }

INLINE Index channel_of(const Tiling& t, int lane) {
  if (PLANES) return blockIdx.x;
  if (idle(t)) return 0;
  return t.inner == 1 ? first_column(t) + lane : (first_column(t) + lane) / t.inner;
}

// The offsets of this thread's packs, in rising order and without a division for each.
struct Walk {
  Index at, end, jump, within, step, inner, gap;

  INLINE Walk(const Tiling& t) {
    Index row = t.channels * t.inner;
    end = t.outer * row;
    if (PLANES) {
      Index first = ((Index)blockIdx.y * THREADS + threadIdx.x) * WIDTH;
      Index stride = (Index)gridDim.y * THREADS * WIDTH;
      inner = t.inner, gap = row - inner, within = first % inner, step = stride % inner;
      at = first / inner * row + blockIdx.x * inner + within;
      jump = stride / inner * row + step;
    } else {
      unsigned across = t.across, down = THREADS / across;
      at = idle(t) ? end : (blockIdx.y * down + threadIdx.x / across) * row + first_column(t);
      jump = gridDim.y * down * row;
    }
  }

  INLINE void advance() {
    at += jump;
    if (PLANES && (within += step) >= inner) within -= inner, at += gap;
  }
};

// Calls use(at, fetch(at)) for each pack. An output may be an input's own memory, so the compiler
// cannot move loads ahead of stores: DEPTH fetches are started together here, to hide latency.
template <int DEPTH, class Fetch, class Use>
INLINE void each_pack(const Tiling& t, Fetch fetch, Use use) {
  for (Walk walk(t); walk.at < walk.end;) {
    Index at[DEPTH];
    decltype(fetch(0)) fetched[DEPTH];
    UNROLLED for (int k = 0; k < DEPTH; ++k, walk.advance()) {
      at[k] = walk.at;
      fetched[k] = fetch(at[k] < walk.end ? at[k] : at[0]);
    }
    UNROLLED for (int k = 0; k < DEPTH; ++k)
      if (at[k] < walk.end) use(at[k], fetched[k]);
  }
}

// Adds up over the threads that are a multiple of `across` apart. The first `across` get the total.
// Folds may follow each other: one starts in the upper half of `shared` and ends in the lower.
template <int SUMS>
INLINE void fold(double (&sums)[SUMS], unsigned across) {
  __shared__ double shared[SUMS][THREADS];
  unsigned thread = threadIdx.x;
  for (unsigned half = blockDim.x / 2; half >= across; half /= 2) {
    if (thread >= half && thread < 2 * half) {
      UNROLLED for (int s = 0; s < SUMS; ++s) shared[s][thread] = sums[s];
    }
    __syncthreads();
    if (thread < half) {
      UNROLLED for (int s = 0; s < SUMS; ++s) sums[s] += shared[s][thread + half];
    }
  }
}

// One thread's sums. They are saved as [sum][channel][term], for `gather` to read in order.
template <int SUMS>
struct Sums {
  double values[WIDTH][SUMS] = {};

  INLINE double* of(int lane) { return values[PLANES ? 0 : lane]; }

  INLINE void save(const Tiling& t) {
    EACH_LANE {
      if (PLANES && lane) break;
      fold(values[lane], t.across);
      if (threadIdx.x >= t.across || idle(t)) continue;
      Index term = (PLANES ? blockIdx.x : first_column(t) + lane) * gridDim.y + blockIdx.y;
      UNROLLED for (int s = 0; s < SUMS; ++s)
        t.partials[s * t.channels * t.terms + term] = values[lane][s];
    }
  }
};

// In `finish`, where a block has one channel: true for the one thread that gets its totals.
template <int SUMS>
INLINE bool gather(const Tiling& t, double (&sums)[SUMS]) {
  UNROLLED for (int s = 0; s < SUMS; ++s) sums[s] = 0;
  for (Index term = threadIdx.x; term < t.terms; term += blockDim.x) {
    UNROLLED for (int s = 0; s < SUMS; ++s)
      sums[s] += t.partials[(s * t.channels + blockIdx.x) * t.terms + term];
  }
  fold(sums, 1);
  return threadIdx.x == 0;
}

// A float64 as two Reals, so that subtracting a large mean loses nothing.
struct Split {
  Real high, low;
  INLINE Real from(Real x) const { return (x - high) - low; }
};

INLINE Split split(double value) { return {(Real)value, (Real)(value - (Real)value)}; }

// What `finish` hands to `apply`: a struct of Reals for each channel.
template <class Coefficients>
INLINE Coefficients& coefficients(const Tiling& t, Index channel) {
  static_assert(sizeof(Coefficients) <= 10 * sizeof(Real), "see COEFFICIENTS in batch_norm.py");
  return ((Coefficients*)t.coefficients)[channel];
}

// The forward pass. The backward pass calls this too, to find the very same sign again.
struct Affine {
  Split center;
  Real gain, offset;
  INLINE Real operator()(Real x) const { return fma(center.from(x), gain, offset); }
};

INLINE double inverse_deviation(double variance, double eps) { return 1 / sqrt(variance + eps); }

// An empty sum stays 0 even if eps = 0 makes the factor infinite.
INLINE double scaled(double sum, double factor) { return sum == 0 ? 0 : sum * factor; }
