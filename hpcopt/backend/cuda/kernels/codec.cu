// Compression, in the formats of layout/codec.py.
#include "common.cuh"

constexpr u32 INFINITE = 0x7f800000u;
constexpr int TOPK_EACH = TOPK_BLOCK / CODEC_THREADS;
static_assert(INT_BLOCK == 2 * 32 * 4, "a warp covers a block with four values a lane, twice");

// The bits of the magnitude, which are ordered as magnitudes are. NaN counts as infinity.
INLINE u32 size_bits(float x) {
  const u32 bits = __float_as_uint(x) & 0x7fffffffu;
  return bits < INFINITE ? bits : INFINITE;
}

template <int N>
INLINE Floats<N> load_padded(const float* x, i64 first, i64 size) {
  Floats<N> values;
  EACH(n, N / F) {
    const Floats<F> some = first + n * F < size ? load<F>(x + first + n * F) : Floats<F>{};
    EACH(k, F) values[n * F + k] = some[k];
  }
  return values;
}

// The block of values that this warp has to itself.
INLINE i64 warp_block() { return ((i64)blockIdx.x * blockDim.x + threadIdx.x) / 32; }

KERNEL pack_ints(const float* x, i64 size, u32* packed, i64 bits) {
  const i64 block = warp_block(), lane = threadIdx.x % 32;
  if (block * INT_BLOCK >= size) return;
  u32* words = packed + block * (1 + INT_BLOCK / 32 * bits);
  Floats<4> values[2];
  EACH(half, 2) values[half] = load_padded<4>(x, block * INT_BLOCK + 128 * half + 4 * lane, size);
  float peak = 0;
  EACH(half, 2) EACH(k, 4) peak = fmaxf(peak, __uint_as_float(size_bits(values[half][k])));
  peak = reduce_lanes<32>(peak, Max());
  const float step = size_bits(peak) < TINY_BITS ? 0.f : peak / ((1 << (bits - 1)) - 1);
  u32 codes[2] = {0, 0};
  if (step > 0 && size_bits(peak) < INFINITE)
    EACH(half, 2) EACH(k, 4) codes[half] |= (u32)((int)rintf(values[half][k] / step) & ((1 << bits) - 1)) << 8 * k;
  if (lane == 0) words[0] = __float_as_uint(step);
  words[1 + lane] = bits == 8 ? codes[0] : codes[0] | codes[1] << 4;
  if (bits == 8) words[33 + lane] = codes[1];
}

KERNEL unpack_ints(float* out, i64 size, const u32* packed, i64 bits, double scale) {
  ACROSS_GRID(i, size, F) {
    const u32* words = packed + i / INT_BLOCK * (1 + INT_BLOCK / 32 * bits);
    const int at = i % INT_BLOCK, byte = bits == 8 ? at : at % 128;
    const u32 codes = words[1 + byte / 4] >> (8 * (byte % 4) + (byte == at ? 0 : 4));
    Floats<F> values;
    EACH(k, F) values[k] = (int)(codes >> 8 * k << (32 - bits)) >> (32 - bits);
    store(out + i, load<F>(out + i) + values * __uint_as_float(words[0]) * (float)scale);
  }
}

// The sum over the threads before this one.
INLINE int sum_before(int x) {
  __shared__ int of_warp[32];
  int before = 0;
  _Pragma("unroll") for (int step = 1; step < 32; step *= 2) {
    const int other = __shfl_xor_sync(ALL_LANES, x, step);
    if (threadIdx.x & step) before += other;
    x += other;
  }
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  for (int warp = 0; warp < (int)threadIdx.x / 32; ++warp) before += of_warp[warp];
  __syncthreads();
  return before;
}

// A set of a thread's values has a bit for each.
INLINE u32 reaching(const Floats<TOPK_EACH>& values, u32 cut) {
  u32 set = 0;
  EACH(k, TOPK_EACH) set |= (u32)(size_bits(values[k]) >= cut) << k;
  return set;
}

INLINE u32 largest(const Floats<TOPK_EACH>& values, int kept) {
  u32 cut = 0;
  for (u32 bit = 1u << 30; bit; bit /= 2) {
    const int count = reduce_block(__popc(reaching(values, cut | bit)), Sum());
    if (count >= kept) cut |= bit;
    if (count == kept) break;
  }
  if (cut < TINY_BITS) cut = TINY_BITS;
  u32 set = reaching(values, cut + 1), ties = reaching(values, cut) ^ set;
  int room = kept - reduce_block(__popc(set), Sum());
  for (room -= sum_before(__popc(ties)); room > 0 && ties; --room, ties &= ties - 1) set |= ties & (0 - ties);
  return set;
}

INLINE double mean_size(const Floats<TOPK_EACH>& values, u32 set) {
  double total = 0;
  EACH(k, TOPK_EACH) if (set >> k & 1) total += __uint_as_float(size_bits(values[k]));
  const int count = reduce_block(__popc(set), Sum());
  return reduce_block(total, Sum()) / (count ? count : 1);
}

// A block of threads for each block of values. `block_words` and `bitmap` count 32-bit words.
KERNEL pack_topk(const float* x, i64 size, u32* packed, i64 block_words, i64 bitmap, i64 kept, i64 low_bits) {
  __shared__ u32 words[TOPK_BLOCK / 8];  // at most 2.5 bits a value, and the header
  ACROSS_ROW(w, block_words, 1) words[w] = 0;
  const int first = threadIdx.x * TOPK_EACH;
  const Floats<TOPK_EACH> values = load_padded<TOPK_EACH>(x, (i64)blockIdx.x * TOPK_BLOCK + first, size);
  const u32 set = largest(values, kept);
  const double middle = mean_size(values, set);
  u32 large = 0;
  EACH(k, TOPK_EACH) large |= set & (u32)(__uint_as_float(size_bits(values[k])) >= middle) << k;
  const float smaller = mean_size(values, set ^ large), larger = mean_size(values, large);
  if (threadIdx.x < 2) words[threadIdx.x] = __float_as_uint(threadIdx.x ? larger : smaller);
  int n = sum_before(__popc(set));
  EACH(k, TOPK_EACH) if (set >> k & 1) {
    const int index = first + k, bit = 64 + n * (low_bits + 2), mark = n++ + (index >> low_bits);
    const i64 field = (index & ((1 << low_bits) - 1)) << 2 | (large >> k & 1) << 1 | __float_as_uint(values[k]) >> 31;
    atomicOr(words + bit / 32, (u32)(field << bit % 32));
    atomicOr(words + bit / 32 + 1, (u32)(field << bit % 32 >> 32));
    atomicOr(words + bitmap + mark / 32, 1u << mark % 32);
  }
  __syncthreads();
  ACROSS_ROW(w, block_words, 1) packed[blockIdx.x * block_words + w] = words[w];
}

// A lane for each bit of a word of the bitmap.
KERNEL unpack_topk(float* out, i64 size, const u32* packed, i64 block_words, i64 bitmap, i64 kept, i64 low_bits,
                   double scale) {
  const i64 first = warp_block() * TOPK_BLOCK;
  if (first >= size) return;
  const u32* words = packed + warp_block() * block_words;
  const int lane = threadIdx.x % 32;
  for (int w = 0, seen = 0; w < block_words - bitmap; ++w) {
    const u32 marks = words[bitmap + w];
    const int n = seen + __popc(marks & ((1u << lane) - 1)), bit = 64 + n * (low_bits + 2);
    seen += __popc(marks);
    if (!(marks >> lane & 1) || n >= kept) continue;
    const u32 field = ((unsigned long long)words[bit / 32 + 1] << 32 | words[bit / 32]) >> bit % 32;
    const int index = (32 * w + lane - n) << low_bits | (field >> 2 & ((1 << low_bits) - 1));
    const float value = __uint_as_float(words[field >> 1 & 1] ^ field << 31);
    if (index < TOPK_BLOCK && first + index < size) out[first + index] += value * (float)scale;
  }
}
