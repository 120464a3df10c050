// The kernels around the delta rule's matmuls, in the terms of backend/ops/recurrent.py.
#include "common.cuh"

// A warp takes a row, and its lanes the features.
#define BY_WARP(i, count) for (int i = threadIdx.x / 32; i < (int)(count); i += blockDim.x / 32)
#define BY_LANE(c, width) for (int c = threadIdx.x % 32; c < (int)(width); c += 32)
#define DELTA_INPUTS                                                                                      \
  i64 dim, i64 value_dim, i64 key_heads, i64 heads, i64 tokens, T *mixed, i64 pitch, T *gates, i64 gate_pitch, \
      const T *rates, const int *positions
#define DELTA_CHUNKS \
  float *factors, float *queries, float *keys, float *reading, float *erasing, float *writing, float *values

INLINE float warp_sum(float x) { return reduce_lanes<32>(x, Sum()); }

struct Gate {
  float beta, log_f, slope;

  INLINE Gate(const T* row, const T* rates, int head, int heads) {
    const float a = widen(row[heads + head]) + widen(rates[heads + head]), rate = -expf(widen(rates[head]));
    beta = sigmoid(widen(row[head]));
    log_f = rate * (fmaxf(a, 0.0f) + log1pf(expf(-fabsf(a))));
    slope = rate * sigmoid(a);
  }
};

INLINE float unit_scale(const T* head, int dim) {
  float squares = 0;
  BY_LANE(c, dim) squares += widen(head[c]) * widen(head[c]);
  return rsqrtf(warp_sum(squares) + UNIT_EPS);
}

// Fills in a and e.
INLINE void multiply_decays(float* factors) {
  __syncthreads();
  if (threadIdx.x == 0) {
    float a = 1, e = 1;
    for (int i = 0; i < CHUNK; ++i) {
      factors[2 * CHUNK + i] = a *= factors[i];
      factors[4 * CHUNK - 1 - i] = e;
      e *= factors[CHUNK - 1 - i];
    }
  }
  __syncthreads();
}

// A block for each matrix of the stacks.
KERNEL fill_chunks(DELTA_INPUTS, DELTA_CHUNKS) {
  __shared__ float own[4 * CHUNK];
  const i64 item = blockIdx.x, first = item / heads * CHUNK;
  const int head = item % heads;
  ACROSS_ROW(i, CHUNK, 1) {
    own[i] = 1, own[CHUNK + i] = 0;
    if (first + i >= tokens) continue;
    const Gate gate(gates + (first + i) * gate_pitch, rates, head, heads);
    own[i] = positions[first + i] ? expf(gate.log_f) : 0.0f, own[CHUNK + i] = gate.beta;
  }
  multiply_decays(own);
  ACROSS_ROW(i, 4 * CHUNK, 1) factors[item * 4 * CHUNK + i] = own[i];
  BY_WARP(i, CHUNK) {
    const bool real = first + i < tokens;
    const T *token = mixed + (first + i) * pitch, *q = token + head / (heads / key_heads) * dim;
    const T *k = q + key_heads * dim, *v = token + 2 * key_heads * dim + head * value_dim;
    const float q_scale = real ? unit_scale(q, dim) * rsqrtf(dim) : 0.0f, k_scale = real ? unit_scale(k, dim) : 0.0f;
    const float beta = own[CHUNK + i], a = own[2 * CHUNK + i];
    const i64 row = item * CHUNK + i;
    BY_LANE(c, dim) {
      const float query = real ? widen(q[c]) * q_scale : 0.0f, key = real ? widen(k[c]) * k_scale : 0.0f;
      const i64 at = row * dim + c;
      queries[at] = query, keys[at] = key, reading[at] = a * query;
      erasing[at] = beta * a * key, writing[at] = own[3 * CHUNK + i] * key;
    }
    BY_LANE(c, value_dim) values[row * value_dim + c] = real ? beta * widen(v[c]) : 0.0f;
  }
}

// From the gradients of the value heads that share this head, which lie a matrix apart.
INLINE void unit_backward(T* head, int dim, const float* d_unit, int group, float length) {
  const float scale = unit_scale(head, dim);
  float along = 0;
  BY_LANE(c, dim)
    for (int member = 0; member < group; ++member) along += d_unit[member * CHUNK * dim + c] * widen(head[c]);
  along = warp_sum(along) * scale * scale;
  BY_LANE(c, dim) {
    float total = -along * widen(head[c]);
    for (int member = 0; member < group; ++member) total += d_unit[member * CHUNK * dim + c];
    put(head + c, total * scale * length);
  }
}

// A block for each chunk and key head.
KERNEL fill_chunks_backward(DELTA_INPUTS, DELTA_CHUNKS, float* d_rates) {
  __shared__ float own[4 * CHUNK], in_a[CHUNK], in_e[CHUNK], d_beta[CHUNK];
  const int group = heads / key_heads, left = blockIdx.x % key_heads * dim;
  const i64 chunk = blockIdx.x / key_heads, first = chunk * CHUNK, top = (i64)blockIdx.x * group;
  const int count = tokens - first < CHUNK ? tokens - first : CHUNK;
  for (i64 item = top; item < top + group; ++item) {
    const int head = item % heads;
    const float* given = factors + item * 4 * CHUNK;
    ACROSS_ROW(i, 2 * CHUNK, 1) own[i] = given[i];
    multiply_decays(own);
    BY_WARP(i, count) {
      T *token = mixed + (first + i) * pitch, *v = token + 2 * key_heads * dim + head * value_dim;
      const T *q = token + left, *k = q + key_heads * dim;
      const float q_scale = unit_scale(q, dim) * rsqrtf(dim), k_scale = unit_scale(k, dim);
      const float beta = own[CHUNK + i], a = own[2 * CHUNK + i], e = own[3 * CHUNK + i];
      const i64 row = item * CHUNK + i;
      float read = 0, erased = 0, written = 0, valued = 0;
      BY_LANE(c, dim) {
        const i64 at = row * dim + c;
        const float d_read = a * reading[at], d_erased = a * erasing[at], d_written = e * writing[at];
        read += widen(q[c]) * q_scale * d_read;
        erased += widen(k[c]) * k_scale * d_erased;
        written += widen(k[c]) * k_scale * d_written;
        queries[at] += d_read, keys[at] += beta * d_erased + d_written;
      }
      BY_LANE(c, value_dim) {
        valued += widen(v[c]) * values[row * value_dim + c];
        put(v + c, beta * values[row * value_dim + c]);
      }
      read = warp_sum(read + beta * erased), written = warp_sum(written), valued = warp_sum(erased + valued);
      if (threadIdx.x % 32 == 0) in_a[i] = read, in_e[i] = written, d_beta[i] = given[3 * CHUNK + i] + valued;
    }
    __syncthreads();
    float d_rate = 0, d_bias = 0;
    ACROSS_ROW(i, count, 1) {
      float d_log = given[2 * CHUNK + i];
      for (int j = 0; j < count; ++j) d_log += j < i ? in_e[j] : in_a[j];
      if (!positions[first + i]) d_log = 0;
      T* row = gates + (first + i) * gate_pitch;
      const Gate gate(row, rates, head, heads);
      d_rate += d_log * gate.log_f, d_bias += d_log * gate.slope;
      put(row + head, d_beta[i] * gate.beta * (1 - gate.beta));
      put(row + heads + head, d_log * gate.slope);
    }
    d_rate = reduce_block(d_rate, Sum()), d_bias = reduce_block(d_bias, Sum());
    if (threadIdx.x == 0) d_rates[2 * chunk * heads + head] = d_rate, d_rates[(2 * chunk + 1) * heads + head] = d_bias;
  }
  BY_WARP(i, count) {
    T* q = mixed + (first + i) * pitch + left;
    unit_backward(q, dim, queries + (top * CHUNK + i) * dim, group, rsqrtf(dim));
    unit_backward(q + key_heads * dim, dim, keys + (top * CHUNK + i) * dim, group, 1.0f);
  }
}

// Both have a block for each matrix, and a thread for each of its columns. Tiles have a spare column, so that
// threads which each walk a row meet in no bank.
KERNEL solve_chunks(i64, const float* factors, float* scores, float* grams, float* inverses) {
  __shared__ float gram[CHUNK][CHUNK + 1], inverse[CHUNK][CHUNK + 1];
  const float* f = factors + (i64)blockIdx.x * 4 * CHUNK;
  const int j = threadIdx.x;
  const i64 top = (i64)blockIdx.x * CHUNK * CHUNK + j;
  float decay = 0;
  for (int i = 0; i < CHUNK; ++i) {
    const float below = decay * f[i];
    decay = i == j ? 1.0f : below;
    scores[top + i * CHUNK] *= decay;
    gram[i][j] = grams[top + i * CHUNK] *= below;
  }
  __syncthreads();
  for (int i = 0; i < CHUNK; ++i) {
    float earlier = 0;
    for (int m = 0; m < i; ++m) earlier += gram[i][m] * inverse[m][j];
    inverses[top + i * CHUNK] = inverse[i][j] = i == j ? 1.0f : -f[CHUNK + i] * earlier;
  }
}

KERNEL solve_chunks_backward(i64, const float* factors, const float* scores, const float* grams, float* d_scores,
                             float* d_systems, float* d_factors) {
  __shared__ float tile[CHUNK][CHUNK + 1], solved[CHUNK][CHUNK + 1];
  const float* f = factors + (i64)blockIdx.x * 4 * CHUNK;
  const int j = threadIdx.x;
  const i64 top = (i64)blockIdx.x * CHUNK * CHUNK + j;
  float moved = 0, d_log = 0, d_beta = 0, decay = 0;
  for (int i = CHUNK - 1; i >= 0; --i) {
    const i64 at = top + i * CHUNK;
    solved[i][j] = d_systems[at] * grams[at];
    moved += solved[i][j] * f[CHUNK + i] + d_scores[at] * scores[at];
    tile[i][j] = i > j ? moved : 0.0f;
  }
  __syncthreads();
  for (int m = 0; m < CHUNK; ++m) d_log += tile[j][m], d_beta += solved[j][m];
  d_factors += (i64)blockIdx.x * 4 * CHUNK + j;
  d_factors[0] = f[j], d_factors[CHUNK] = f[CHUNK + j], d_factors[2 * CHUNK] = d_log, d_factors[3 * CHUNK] = d_beta;
  __syncthreads();
  for (int i = 0; i < CHUNK; ++i) {
    const float below = decay * f[i];
    decay = i == j ? 1.0f : below;
    d_scores[top + i * CHUNK] *= decay;
    tile[i][j] = d_systems[top + i * CHUNK] * below * f[CHUNK + i];
  }
  __syncthreads();
  for (int i = 0; i < CHUNK; ++i) d_systems[top + i * CHUNK] = tile[i][j] + tile[j][i];
}

// A row of blocks for each matrix.
KERNEL decay_state(const float* state, float* out, i64 size, const float* factors, i64 accumulate) {
  const float decay = factors[(i64)blockIdx.y * 4 * CHUNK + 3 * CHUNK - 1];
  state += blockIdx.y * size, out += blockIdx.y * size;
  ACROSS_GRID(i, size, F) {
    const Floats<F> value = load<F>(state + i) * decay;
    store(out + i, accumulate ? value + load<F>(out + i) : value);
  }
}

KERNEL decay_state_backward(const float* d_out, const float* state, i64 size, const float* factors,
                            float* d_factors) {
  const i64 own = (i64)blockIdx.x * 4 * CHUNK;
  float total = 0;
  ACROSS_ROW(i, size, F) total += dot(load<F>(d_out + blockIdx.x * size + i), load<F>(state + blockIdx.x * size + i));
  total = reduce_block(total, Sum()) * factors[own + 3 * CHUNK - 1];
  ACROSS_ROW(i, CHUNK, 1) d_factors[own + 2 * CHUNK + i] += total;
}

// A block for each token and value head. A thread takes columns of the state.
KERNEL delta_step(DELTA_INPUTS, const int* slots, float* states, float* out) {
  const i64 token = blockIdx.x / heads, head = blockIdx.x % heads;
  const T *q = mixed + token * pitch + head / (heads / key_heads) * dim, *k = q + key_heads * dim;
  const T* v = mixed + token * pitch + 2 * key_heads * dim + head * value_dim;
  const Gate gate(gates + token * gate_pitch, rates, head, heads);
  const float f = expf(gate.log_f), q_scale = unit_scale(q, dim) * rsqrtf(dim), k_scale = unit_scale(k, dim);
  states += (slots[token] * heads + head) * dim * value_dim;
  ACROSS_ROW(c, value_dim, 1) {
    float known = 0, result = 0;
    for (int i = 0; i < dim; ++i) known += states[i * value_dim + c] * widen(k[i]);
    const float news = (widen(v[c]) - known * f * k_scale) * gate.beta * k_scale;
    for (int i = 0; i < dim; ++i) {
      float& state = states[i * value_dim + c];
      state = state * f + news * widen(k[i]);
      result += state * widen(q[i]);
    }
    out[blockIdx.x * value_dim + c] = result * q_scale;
  }
}

INLINE float silu_slope(float x) { return sigmoid(x) * (1 + x * sigmoid(-x)); }

INLINE float head_scale(const float* x, int dim, float eps) {
  float squares = 0;
  BY_LANE(c, dim) squares += x[c] * x[c];
  return rsqrtf(warp_sum(squares) / dim + eps);
}

// A block for each token.
KERNEL gated_norm(i64 dim, i64 heads, i64 length, const float* x, const T* gates, i64 pitch, const T* weight,
                  double eps, T* out) {
  const i64 token = blockIdx.x;
  BY_WARP(head, heads) {
    const float* row = x + ((token / length * heads + head) * length + token % length) * dim;
    const float scale = head_scale(row, dim, eps);
    BY_LANE(c, dim) {
      const float z = widen(gates[token * pitch + head * dim + c]);
      put(out + (token * heads + head) * dim + c, row[c] * scale * widen(weight[c]) * z * sigmoid(z));
    }
  }
}

// A block for each matrix. The rows' sums come first, so that a thread can then take whole columns.
KERNEL gated_norm_backward(i64 dim, i64 heads, i64 length, float* x, T* gates, i64 pitch, const T* weight,
                           double eps, const T* d_out, i64 tokens, float* d_weights) {
  __shared__ float scales[CHUNK], pulls[CHUNK];
  const i64 first = blockIdx.x / heads * length, left = blockIdx.x % heads * dim;
  const int count = tokens - first < length ? tokens - first : length;
  x += blockIdx.x * length * dim, gates += first * pitch + left, d_out += first * heads * dim + left;
  BY_WARP(i, count) {
    const float scale = head_scale(x + i * dim, dim, eps);
    float along = 0;
    BY_LANE(c, dim) {
      const float z = widen(gates[i * pitch + c]);
      along += widen(d_out[i * heads * dim + c]) * z * sigmoid(z) * widen(weight[c]) * x[i * dim + c];
    }
    along = warp_sum(along);
    if (threadIdx.x % 32 == 0) scales[i] = scale, pulls[i] = along * scale / dim;
  }
  __syncthreads();
  ACROSS_ROW(c, dim, 1) {
    const float gain = widen(weight[c]);
    float d_gain = 0;
    for (int i = 0; i < count; ++i) {
      const float z = widen(gates[i * pitch + c]), d_y = widen(d_out[i * heads * dim + c]);
      const float unit = x[i * dim + c] * scales[i], d_gained = d_y * z * sigmoid(z);
      d_gain += d_gained * unit;
      put(gates + i * pitch + c, d_y * unit * gain * silu_slope(z));
      x[i * dim + c] = scales[i] * (d_gained * gain - unit * pulls[i]);
    }
    for (int i = count; i < length; ++i) x[i * dim + c] = 0;
    d_weights[blockIdx.x * dim + c] = d_gain;
  }
}

INLINE float convolved(const T* x, i64 pitch, const T* own_taps, int taps, int position) {
  float total = 0;
  for (int n = 0; n < taps && n <= position; ++n) total += widen(x[-n * pitch]) * widen(own_taps[taps - 1 - n]);
  return total;
}

// A block for each 32 channels, whose warps share the rows.
KERNEL causal_conv_slopes(i64 width, i64 taps, const T* x, i64 pitch, const T* weight, const int* positions,
                          i64 rows, T* d_out, float* d_weight) {
  __shared__ float sums[SUM_WARPS][MOST_TAPS][32];
  const int lane = threadIdx.x % 32, c = blockIdx.x * 32 + lane;
  float d_taps[MOST_TAPS] = {};
  BY_WARP(row, c < width ? rows : 0) {
    const T* own = x + row * pitch + c;
    const float total = convolved(own, pitch, weight + c * taps, taps, positions[row]);
    const float d_total = widen(d_out[row * width + c]) * silu_slope(total);
    put(d_out + row * width + c, d_total);
    EACH(n, MOST_TAPS) if (n < taps && n <= positions[row]) d_taps[n] += d_total * widen(own[-n * pitch]);
  }
  EACH(n, MOST_TAPS) sums[threadIdx.x / 32][n][lane] = d_taps[n];
  __syncthreads();
  BY_WARP(n, d_weight && c < width ? taps : 0) {
    float total = 0;
    EACH(warp, SUM_WARPS) total += sums[warp][n][lane];
    d_weight[c * taps + taps - 1 - n] += total;
  }
}

// The rest have a block for each token.
KERNEL causal_conv(i64 width, i64 taps, const T* x, i64 pitch, const T* weight, const int* positions, T* out) {
  ACROSS_ROW(c, width, 1) {
    const float total = convolved(x + blockIdx.x * pitch + c, pitch, weight + c * taps, taps, positions[blockIdx.x]);
    put(out + blockIdx.x * width + c, total * sigmoid(total));
  }
}

KERNEL causal_conv_inputs(i64 width, i64 taps, T* d_x, i64 pitch, const T* weight, const int* positions, i64 rows,
                          const T* d_totals) {
  const i64 row = blockIdx.x;
  ACROSS_ROW(c, width, 1) {
    float total = 0;
    for (int n = 0; n < taps && row + n < rows && n <= positions[row + n]; ++n)
      total += widen(d_totals[(row + n) * width + c]) * widen(weight[c * taps + taps - 1 - n]);
    put(d_x + row * pitch + c, total);
  }
}

KERNEL split_gates(T* fused, T* qkv, T* gates, i64 dim, i64 gate_width, i64 qkv_width, i64 inverse) {
  fused += blockIdx.x * (gate_width + qkv_width), qkv += blockIdx.x * qkv_width, gates += blockIdx.x * gate_width;
  ACROSS_ROW(c, gate_width + qkv_width, V) {
    const int part = c / (int)dim;
    T* apart = c >= 2 * gate_width ? qkv + c - gate_width : (part % 2 ? gates : qkv) + part / 2 * dim + c % (int)dim;
    if (inverse) store(fused + c, load<V>(apart));
    else store(apart, load<V>(fused + c));
  }
}

KERNEL sigmoid_gate(const T* x, const T* gates, T* out, i64 width) {
  const i64 row = blockIdx.x * width;
  ACROSS_ROW(c, width, V) {
    Floats<V> opened = load<V>(gates + row + c);
    EACH(k, V) opened[k] = sigmoid(opened[k]);
    store(out + row + c, load<V>(x + row + c) * opened);
  }
}

KERNEL sigmoid_gate_backward(T* d_out, const T* x, T* gates, i64 width) {
  const i64 row = blockIdx.x * width;
  ACROSS_ROW(c, width, V) {
    Floats<V> d_x = load<V>(d_out + row + c), closed = load<V>(gates + row + c);
    EACH(k, V) d_x[k] *= sigmoid(closed[k]), closed[k] = sigmoid(-closed[k]);
    store(gates + row + c, d_x * load<V>(x + row + c) * closed);
    store(d_out + row + c, d_x);
  }
}
