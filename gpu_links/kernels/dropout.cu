// A dropout mask as a function of the key and the element's index, so the key stays on the device.
// dropout.py defines Element, and Real for arithmetic on it.
#include "common.cuh"

struct Draw {
  const Index* key;
  Element* mask;
  Index size;
  double keep_prob;
};

// Output number `index` of the SplitMix64 generator that starts from `seed`.
INLINE uint64 split_mix(uint64 seed, uint64 index) {
  uint64 z = seed + (index + 1) * 0x9e3779b97f4a7c15ull;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}

KERNEL run(const Draw draw) {
  uint64 seed = split_mix(*draw.key, 0), kept = draw.keep_prob * (1ull << 53);
  Real survivor = 1 / draw.keep_prob;
  Index first = (Index)blockIdx.x * THREADS + threadIdx.x;
  for (Index i = first; i < draw.size; i += (Index)gridDim.x * THREADS)
    draw.mask[i] = cast<Element, Real>(split_mix(seed, i) >> 11 < kept ? survivor : 0);
}
