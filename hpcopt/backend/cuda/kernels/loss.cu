// Cross-entropy, KL divergence and the next token, over one shard of the vocabulary.
#include "common.cuh"

// Rows lie `pitch` apart, so the last vector of a row may end in padding.
INLINE Floats<V> load_logits(const T* row, int c, int width) {
  Floats<V> x = load<V>(row + c);
  if (c + V > width) EACH(k, V) x[k] = c + k < width ? x[k] : LOWEST;
  return x;
}

// A block for each row, which it reads once.
KERNEL logit_stats(const T* __restrict__ logits, i64 pitch, i64 width, const int* targets, i64 first_token,
                   float* stats) {
  const i64 row = blockIdx.x;
  logits += row * pitch;
  Denominator sum;
  _Pragma("unroll 2") ACROSS_ROW(c, width, V) sum.add(load_logits(logits, c, width));
  sum.raise_peak(reduce_block(sum.peak, Max()));
  const float total = reduce_block(sum.total, Sum());
  if (threadIdx.x == 0) {
    const i64 target = targets[row] - first_token;
    stats[2 * row] = sum.peak + logf(total);
    stats[2 * row + 1] = 0 <= target && target < width ? widen(logits[target]) : 0.0f;
  }
}

INLINE float whole_log_sum_exp(const float* stats, i64 shards, i64 rows, i64 row) {
  Denominator sum;
  for (i64 shard = 0; shard < shards; ++shard) sum.add(load<1>(stats + 2 * (shard * rows + row)));
  return sum.peak + logf(sum.total);
}

// Block 0 adds up the loss; each further block, if there are any, writes one row's gradient.
KERNEL cross_entropy(T* logits, i64 pitch, i64 width, const int* targets, i64 first_token, const float* stats,
                     i64 shards, i64 rows, double scale, double cap, double z_weight, const float* weights,
                     double* loss) {
  if (blockIdx.x == 0) {
    double total = 0;
    ACROSS_ROW(row, rows, 1) {
      float of_target = 0;
      for (i64 shard = 0; shard < shards; ++shard) of_target += stats[2 * (shard * rows + row) + 1];
      total += whole_log_sum_exp(stats, shards, rows, row) - of_target;
    }
    total = reduce_block(total, Sum());
    if (threadIdx.x == 0) *loss += total;
    return;
  }
  // The last rows come first: they are the ones that logit_stats left in the cache.
  const i64 row = rows - blockIdx.x;
  const int target = targets[row] - first_token;
  const float lse = whole_log_sum_exp(stats, shards, rows, row), pull = 1 + 2 * (float)z_weight * lse;
  if (weights) scale *= weights[row];
  logits += row * pitch;
  ACROSS_ROW(c, width, V) {
    Floats<V> x = load<V>(logits + c);
    EACH(k, V) x[k] = (__expf(x[k] - lse) * pull - (c + k == target ? 1.0f : 0.0f)) * cap_slope(x[k], cap);
    if (c + V <= width) store(logits + c, x * (float)scale);
    else EACH(k, V) if (c + k < width) put(logits + c + k, x[k] * (float)scale);
  }
}

// A block for each row, here and in the next.
KERNEL kl_divergence(const T* __restrict__ p, const T* __restrict__ q, i64 pitch, i64 width, const float* p_stats,
                     const float* q_stats, i64 shards, float* out) {
  const i64 row = blockIdx.x;
  const float p_lse = whole_log_sum_exp(p_stats, shards, gridDim.x, row);
  const float q_lse = whole_log_sum_exp(q_stats, shards, gridDim.x, row);
  float total = 0;
  _Pragma("unroll 2") ACROSS_ROW(c, width, V) {
    const Floats<V> x = load<V>(p + row * pitch + c), y = load<V>(q + row * pitch + c);
    EACH(k, V) total += c + k < width ? __expf(x[k] - p_lse) * ((x[k] - p_lse) - (y[k] - q_lse)) : 0.0f;
  }
  total = reduce_block(total, Sum());
  if (threadIdx.x == 0) out[row] = total;
}

KERNEL kl_gradient(T* p, const T* __restrict__ q, i64 pitch, i64 width, i64 q_width, const float* p_stats,
                   const float* q_stats, i64 shards, const float* reverse, double scale, double cap) {
  const i64 row = blockIdx.x;
  const float p_lse = whole_log_sum_exp(p_stats, shards, gridDim.x, row);
  const float q_lse = whole_log_sum_exp(q_stats, shards, gridDim.x, row), kl = reverse ? reverse[row] : 0.0f;
  p += row * pitch;
  ACROSS_ROW(c, width, V) {
    Floats<V> x = load<V>(p + c);
    const Floats<V> y = c < q_width ? load<V>(q + row * pitch + c) : x;
    EACH(k, V) {
      const float log_p = x[k] - p_lse, log_q = y[k] - q_lse;
      const float pull = reverse ? __expf(log_p) * (log_p - log_q - kl) : __expf(log_p) - __expf(log_q);
      x[k] = c + k < q_width ? pull * cap_slope(x[k], cap) * (float)scale : 0.0f;
    }
    if (c + V <= width) store(p + c, x);
    else EACH(k, V) if (c + k < width) put(p + c + k, x[k]);
  }
}

// A block for each row. Each thread sums a range of columns, and the one whose range holds the share looks into it.
KERNEL draw_token(const T* __restrict__ logits, i64 pitch, i64 width, i64 first_token, const float* stats,
                  const double* shares, float* drawn) {
  __shared__ double sums[1024];
  const i64 row = blockIdx.x;
  const int each = (width + blockDim.x - 1) / blockDim.x, first = threadIdx.x * each;
  const int stop = first + each < width ? first + each : width;
  const float lse = stats[2 * row];
  logits += row * pitch;
  double own = 0, before = 0, total = 0;
  for (int c = first; c < stop; ++c) own += expf(widen(logits[c]) - lse);
  sums[threadIdx.x] = own;
  __syncthreads();
  for (int thread = 0; thread < blockDim.x; ++thread) {
    if (thread == threadIdx.x) before = total;
    total += sums[thread];
  }
  const double wanted = shares[row] * total;
  if (!(before <= wanted && wanted < before + own)) return;
  int column = first;
  for (int c = first; c < stop && before <= wanted; ++c) {
    const float p = expf(widen(logits[c]) - lse);
    if (p > 0) before += p, column = c;
  }
  drawn[2 * row] = widen(logits[column]);
  drawn[2 * row + 1] = first_token + column;
}

// A block for each row. No row is padded.
KERNEL keep_above(T* logits, i64 pitch, i64 width, const double* floors, double dropped, float* counts) {
  const float floor = floors[blockIdx.x];
  logits += blockIdx.x * pitch;
  float count = 0;
  ACROSS_ROW(c, width, V) {
    Floats<V> x = load<V>(logits + c);
    EACH(k, V) count += x[k] > floor, x[k] = x[k] > floor ? x[k] : (float)dropped;
    store(logits + c, x);
  }
  count = reduce_block(count, Sum());
  if (threadIdx.x == 0) counts[blockIdx.x] = count;
}

// A block for each row. Columns are negated, so that the largest is the first.
KERNEL argmax(const T* __restrict__ logits, i64 pitch, i64 width, i64 first_token, float* best) {
  const i64 row = blockIdx.x;
  logits += row * pitch;
  float peak = LOWEST;
  int column = 0;
  _Pragma("unroll 2") ACROSS_ROW(c, width, V) {
    const Floats<V> x = load_logits(logits, c, width);
    EACH(k, V) if (x[k] > peak) peak = x[k], column = c + k;
  }
  const float largest = reduce_block(peak, Max());
  const float first = -reduce_block(peak == largest ? -(float)column : LOWEST, Max());
  if (threadIdx.x == 0) {
    best[2 * row] = largest;
    best[2 * row + 1] = first_token + first;
  }
}
