// What every kernel shares. The launcher defines ELEMENT, and each upper-case flag that a file
// tests. No CUDA header is included, so NVRTC alone can compile this.

#define THREADS 256
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define INLINE __device__ __forceinline__

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
typedef float float32;
typedef double float64;
typedef ELEMENT Element;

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

INLINE float widen(float16 x) { return half_bits_to_float(x.bits); }
INLINE float widen(bfloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }
INLINE float widen(float x) { return x; }
INLINE double widen(double x) { return x; }

INLINE void put(float16& out, float x) { out.bits = float_to_half_bits(x); }
INLINE void put(bfloat16& out, float x) {
  unsigned bits = __float_as_uint(x);  // rounds to nearest, ties to even
  out.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
INLINE void put(float& out, float x) { out = x; }
INLINE void put(double& out, double x) { out = x; }

// The type of arithmetic on elements: half precision is only a storage format.
typedef decltype(widen(Element())) Real;

// Types for the fields of a kernel's argument. The launcher reads those structs from the source.
typedef long long Index;
typedef const Element* In;
typedef Element* Out;
typedef Real* Reals;
typedef double* Doubles;
typedef unsigned char* Bytes;
typedef const Index* Indices;

// A short array of float, double or Element, which may be absent.
struct Vector {
  void* data;
  Index itemsize;

  INLINE double read(Index i, double absent = 0) const {
    if (!data) return absent;
    if (itemsize == 8) return ((const double*)data)[i];
    return itemsize == 4 ? ((const float*)data)[i] : widen(((const Element*)data)[i]);
  }
  INLINE void write(Index i, double value) const {
    if (!data) return;
    if (itemsize == 8) ((double*)data)[i] = value;
    else if (itemsize == 4) ((float*)data)[i] = (float)value;
    else put(((Element*)data)[i], (Real)value);
  }
};

INLINE Index thread_in_grid() { return (Index)blockIdx.x * blockDim.x + threadIdx.x; }
INLINE double at_least_one(double count) { return count > 1 ? count : 1; }
