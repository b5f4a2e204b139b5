// A dropout mask as a function of the key and the element's index, so the key stays on the device.
#include "common.cuh"

struct Job {
  Indices key;
  Out mask;
  Index size;
  double keep_prob;
};

// Output number `index` of the SplitMix64 generator that starts from `seed`.
INLINE unsigned long long split_mix(unsigned long long seed, unsigned long long index) {
  unsigned long long z = seed + (index + 1) * 0x9e3779b97f4a7c15ull;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}

KERNEL draw_mask(const Job job) {
  unsigned long long seed = split_mix(*job.key, 0), kept = job.keep_prob * (1ull << 53);
  Real survivor = 1 / job.keep_prob;
  for (Index i = thread_in_grid(); i < job.size; i += (Index)gridDim.x * blockDim.x)
    put(job.mask[i], split_mix(seed, i) >> 11 < kept ? survivor : 0);
}
