// Enough of CUDA to run our kernels on the CPU: one block at a time, with a fiber for each thread.
// A fiber runs until its next barrier, in alternating order, so a missing barrier changes results.
#include <ucontext.h>

// Declared here, since <math.h> would take longer to compile than most kernels.
extern "C" {
#define BOTH(name) double name(double); float name##f(float);
BOTH(fabs) BOTH(sqrt) BOTH(floor) BOTH(exp) BOTH(expm1) BOTH(log) BOTH(log1p) BOTH(tanh)
BOTH(erf) BOTH(erfc) BOTH(sin) BOTH(cos)
BOTH(asin) BOTH(acos) BOTH(atan) BOTH(asinh) BOTH(acosh) BOTH(atanh)
double atan2(double, double), fmod(double, double);
float atan2f(float, float), fmodf(float, float);
double pow(double, double), fma(double, double, double);
float powf(float, float), fmaf(float, float, float);
}
#define memcpy __builtin_memcpy
#define memset __builtin_memset
#define abort __builtin_abort

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

static struct { unsigned x, y; } threadIdx, blockIdx, blockDim, gridDim;

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
template <class Words> static void __stwb(Words* to, Words value) { *to = value; }

static float __uint_as_float(unsigned bits) { float x; memcpy(&x, &bits, 4); return x; }
static unsigned __float_as_uint(float x) { unsigned bits; memcpy(&bits, &x, 4); return bits; }
static float half_bits_to_float(unsigned short bits) { _Float16 x; memcpy(&x, &bits, 2); return x; }
static unsigned short float_to_half_bits(float value) {
  _Float16 x = value;
  unsigned short bits;
  memcpy(&bits, &x, 2);
  return bits;
}

enum { MOST_THREADS = 256, STACK = 1 << 16 };
typedef void* Place[5];
static Place scheduler, fibers[MOST_THREADS];
static bool ended[MOST_THREADS], in_fiber;
static int barriers;
static void (*body)(void**);
static void** arguments;

// swapcontext makes a system call each time, so it only gives each fiber its stack.
__attribute__((noinline)) static void jump(Place to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) static void change(Place from, Place to) {
  if (!__builtin_setjmp(from)) jump(to);
}

static void __syncthreads() {
  if (!in_fiber) abort();  // the first block met no barrier
  ++barriers;
  change(fibers[threadIdx.x], scheduler);
}

static void fiber_main() {
  for (;;) {
    change(fibers[threadIdx.x], scheduler);
    body(arguments);
    ended[threadIdx.x] = true;
  }
}

__attribute__((noinline)) static void create(unsigned thread) {
  static char stacks[MOST_THREADS][STACK];
  static ucontext_t fiber;
  getcontext(&fiber);
  fiber.uc_stack.ss_sp = stacks[thread], fiber.uc_stack.ss_size = STACK;
  makecontext(&fiber, fiber_main, 0);
  threadIdx.x = thread;
  if (!__builtin_setjmp(scheduler)) setcontext(&fiber);
}

static void start(unsigned thread) {
  if (!fibers[thread][0]) create(thread);
  ended[thread] = false;
}

// False if some threads left the block while others waited at a barrier.
static bool run_block(bool backwards) {
  unsigned threads = blockDim.x, running = threads;
  for (unsigned t = 0; t < threads; ++t) start(t);
  for (; running == threads; backwards = !backwards) {
    for (unsigned t = 0; t < threads; ++t) {
      threadIdx.x = backwards ? threads - 1 - t : t;
      change(scheduler, fibers[threadIdx.x]);
      running -= ended[threadIdx.x];
    }
  }
  if (running) memset(fibers, 0, sizeof fibers);
  return running == 0;
}

static int run_grid(void (*kernel)(void**), const int* sizes, void** values) {
  gridDim.x = sizes[0], gridDim.y = sizes[1], blockDim.x = sizes[2];
  body = kernel, arguments = values, barriers = 0, in_fiber = true;
  bool backwards = false;
  // Last block first: blocks must not count on any order.
  for (blockIdx.y = gridDim.y; blockIdx.y--;) {
    for (blockIdx.x = gridDim.x; blockIdx.x--;) {
      if (in_fiber) {
        if (!run_block(backwards = !backwards)) return 1;
        // Without barriers, plain calls are faster. In a small grid, each block may have its own job.
        in_fiber = barriers || gridDim.x * gridDim.y <= 256;
      } else {
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) body(arguments);
      }
    }
  }
  return 0;
}

template <class Argument, void (*KERNEL)(Argument)>
static void unpack(void** values) { KERNEL(*(Argument*)values[0]); }
template <class Argument>
static Argument argument_of(void (*)(Argument));

// CuPy compiles with -ftz=true, so a GPU takes subnormal float32 numbers for zero.
struct FlushToZero {
#ifdef __x86_64__
  unsigned before = __builtin_ia32_stmxcsr();
  FlushToZero() { __builtin_ia32_ldmxcsr(before | 0x8040); }
  ~FlushToZero() { __builtin_ia32_ldmxcsr(before); }
#endif
};

#define EXPORT(kernel)                                             \
  extern "C" int launch(const int* sizes, void** values) {         \
    typedef decltype(argument_of(kernel)) Argument;                \
    if (sizes[3] && sizes[3] != sizeof(Argument)) return 2;        \
    FlushToZero mode;                                              \
    return run_grid(unpack<Argument, kernel>, sizes, values);      \
  }
