// What every kernel shares. No CUDA header is included, so NVRTC alone can compile this.

#define THREADS 256
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
typedef float float32;
typedef double float64;
typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned uint32;
typedef unsigned long long uint64;
typedef int64 Index;

#ifdef __CUDA_ARCH__
INLINE float half_bits_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

INLINE unsigned short float_to_half_bits(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

template <class To, class From> INLINE To bitcast(From x) {
  To result;
  memcpy(&result, &x, sizeof result);
  return result;
}

// Half precision is only a storage format: it converts to and from float32.
template <class To, class From> INLINE To cast(From x) { return (To)x; }
template <> INLINE float cast(float16 x) { return half_bits_to_float(x.bits); }
template <> INLINE float cast(bfloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }
template <> INLINE float16 cast(float x) { return {float_to_half_bits(x)}; }
template <> INLINE bfloat16 cast(float x) {
  unsigned bits = __float_as_uint(x);  // rounds to nearest, ties to even
  return {(uint16)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
