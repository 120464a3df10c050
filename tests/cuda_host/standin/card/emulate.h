// Runs CUDA kernels on the CPU. Each thread of a block is a fibre, which yields at shuffles and barriers.
//
// A warp runs as far ahead of the others as the barriers let it, and the order of blocks and of warps changes
// from launch to launch, so that a missing barrier or a dependence between blocks gives a wrong result.
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
static struct { unsigned x, y; } threadIdx, blockIdx, blockDim, gridDim;

namespace emulate {

template <typename To, typename From>
To bits_as(From from) {
  To to{};
  std::memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

enum Stop { SHUFFLE, BARRIER, FINISHED };
enum Result { FINE, WARP_DIVERGED, BARRIER_MISSED };

struct Fibre {
  jmp_buf place;
  bool started;
  Stop stop;
  unsigned shuffles;
  unsigned long long offered[2];  // two, since a lane offers its next value before all have read this one
};

static Fibre fibres[1024];
static jmp_buf scheduler;
static std::function<void()> kernel;
static bool voting, vote;
static unsigned launches;

static void yield(Stop stop) {
  Fibre& fibre = fibres[threadIdx.x];
  fibre.stop = stop;
  if (!_setjmp(fibre.place)) _longjmp(scheduler, 1);
}

static void live() {
  for (;;) {
    kernel();
    yield(FINISHED);
  }
}

// The first switch makes the stack; later ones avoid the system call that swapcontext costs.
static __attribute__((noinline)) Stop resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return fibres[threadIdx.x].stop;
  if (fibres[thread].started) _longjmp(fibres[thread].place, 1);
  fibres[thread].started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_size = (1 << 16) + 64 * (thread % 64);
  context.uc_stack.ss_sp = std::malloc(context.uc_stack.ss_size);
  makecontext(&context, live, 0);
  setcontext(&context);
  std::abort();
}

static Result run_block(bool backwards) {
  const unsigned warps = blockDim.x / 32;
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibres[thread].shuffles = 0;
  for (;;) {
    unsigned finished = 0;
    for (unsigned n = 0; n < warps; ++n) {
      const unsigned first = 32 * (backwards ? warps - 1 - n : n);
      Stop stop;
      do {
        stop = resume(first);
        for (unsigned lane = 1; lane < 32; ++lane)
          if (resume(first + lane) != stop) return WARP_DIVERGED;
      } while (stop == SHUFFLE);
      finished += stop == FINISHED;
    }
    if (finished) return finished == warps ? FINE : BARRIER_MISSED;
    vote = std::exchange(voting, false);
  }
}

static Result run_grid(const unsigned* sizes) {
  gridDim = {sizes[0], sizes[1]};
  blockDim = {sizes[2], 1};
  const unsigned blocks = gridDim.x * gridDim.y;
  ++launches;
  for (unsigned n = 0; n < blocks; ++n) {
    const unsigned block = launches % 2 ? n : blocks - 1 - n;
    blockIdx = {block % gridDim.x, block / gridDim.x};
    if (const Result result = run_block((launches / 2 + n) % 2)) {
      for (Fibre& fibre : fibres) fibre.started = false;
      return result;
    }
  }
  return FINE;
}

template <typename... Parameters, size_t... N>
void call(void (*function)(Parameters...), const long long* words, std::index_sequence<N...>) {
  function(bits_as<Parameters>(words[N])...);
}

template <typename... Parameters>
int launch(void (*function)(Parameters...), const unsigned* sizes, const long long* words) {
  kernel = [=] { call(function, words, std::index_sequence_for<Parameters...>()); };
  return run_grid(sizes);
}

template <typename X>
constexpr char letter() {
  return std::is_pointer_v<X> ? 'p' : std::is_same_v<X, long long> ? 'i' : std::is_same_v<X, double> ? 'd' : '?';
}

template <typename... Parameters>
const char* signature(void (*)(Parameters...)) {
  static const char letters[] = {letter<Parameters>()..., 0};
  return letters;
}

// Offers a value to the warp, and returns which of each lane's two places holds this round's.
template <typename X>
unsigned offer(unsigned lanes, X value) {
  if (lanes != 0xffffffffu) std::abort();
  const unsigned place = fibres[threadIdx.x].shuffles++ % 2;
  fibres[threadIdx.x].offered[place] = bits_as<unsigned long long>(value);
  yield(SHUFFLE);
  return place;
}

}  // namespace emulate

#define EXPORT(name)                                                             \
  extern "C" int launch_##name(const unsigned* sizes, const long long* words) { \
    return emulate::launch(name, sizes, words);                                  \
  }                                                                              \
  extern "C" const char* signature_##name() { return emulate::signature(name); }

template <typename X>
X __shfl_xor_sync(unsigned lanes, X value, int flip) {
  const unsigned place = emulate::offer(lanes, value);
  return emulate::bits_as<X>(emulate::fibres[threadIdx.x ^ flip].offered[place]);
}

inline unsigned __ballot_sync(unsigned lanes, bool value) {
  const unsigned place = emulate::offer(lanes, value);
  unsigned votes = 0;
  for (unsigned lane = 0; lane < 32; ++lane)
    votes |= emulate::fibres[threadIdx.x / 32 * 32 + lane].offered[place] << lane;
  return votes;
}

inline bool __syncthreads_or(bool value) {
  emulate::voting |= value;
  emulate::yield(emulate::BARRIER);
  return emulate::vote;
}

inline void __syncthreads() { __syncthreads_or(false); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned atomicOr(unsigned* at, unsigned bits) { return std::exchange(*at, *at | bits); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float __uint_as_float(unsigned x) { return emulate::bits_as<float>(x); }
inline unsigned __float_as_uint(float x) { return emulate::bits_as<unsigned>(x); }
inline float half_to_float(unsigned short bits) { return emulate::bits_as<_Float16>(bits); }
inline unsigned short float_to_half(float x) { return emulate::bits_as<unsigned short>((_Float16)x); }
// As CUDA defines its fast forms, rounding errors included.
#define __expf(x) exp2f((x) * 1.442695041f)
inline float __fdividef(float a, float b) { return std::fabs(b) > 0x1p126f ? a * 0 : a / b; }
