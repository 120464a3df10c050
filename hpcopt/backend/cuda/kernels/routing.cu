// Routing, and the experts' kernels on rows that are sorted by expert. No sum uses atomics.
// The sources are joined in the order of their names, so `sigmoid` of layers.cu is at hand.
#include "common.cuh"

constexpr float TINY_TOTAL = 1e-20f;

INLINE float minus_infinity() { return __uint_as_float(0xff800000u); }

INLINE float routing_key(const float* scores, const float* bias, int expert) {
  const float key = bias ? scores[expert] + bias[expert] : scores[expert];
  return key == key ? key : minus_infinity();
}

// A bit for each group that picks may come from. A lane takes a group.
INLINE u32 best_groups(const float* scores, const float* bias, int groups, int size, int kept) {
  __shared__ float merits[32];
  const int group = threadIdx.x;
  float first = minus_infinity(), second = first;
  for (int expert = group * size; group < groups && expert < (group + 1) * size; ++expert) {
    const float key = routing_key(scores, bias, expert);
    second = fmaxf(second, key < first ? key : first);
    first = fmaxf(first, key);
  }
  const float own = merits[group] = first + second;
  __syncthreads();
  int turn = 0;
  for (int other = 0; other < groups; ++other) turn += merits[other] > own || (merits[other] == own && other < group);
  return __ballot_sync(ALL_LANES, turn < kept);
}

// A warp for each token. An expert's turn is the number of experts that rank above it.
KERNEL pick_experts(i64 experts, float* scores, float* log_totals, int* picks, i64 each, i64 sigmoids, i64 groups,
                    i64 kept, const float* bias) {
  scores += blockIdx.x * experts;
  if (sigmoids) ACROSS_ROW(expert, experts, 1) scores[expert] = sigmoid(scores[expert]);
  __syncthreads();
  const int size = (int)experts / (int)groups;
  const u32 allowed = kept < groups ? best_groups(scores, bias, groups, size, kept) : ALL_LANES;
  Denominator sum;
  ACROSS_ROW(expert, experts, 1) {
    const float own = (allowed >> (expert / size)) & 1 ? routing_key(scores, bias, expert) : minus_infinity();
    int turn = 0;
    for (int group = 0; group < groups; ++group) {
      for (int other = group * size; other < (group + 1) * size && turn < each; ++other) {
        const float key = (allowed >> group) & 1 ? routing_key(scores, bias, other) : minus_infinity();
        turn += key > own || (key == own && other < expert);
      }
    }
    if (turn < each) picks[blockIdx.x * each + turn] = expert;
    if (sigmoids) sum.total += scores[expert];
    else sum.add(load<1>(scores + expert) + (bias ? bias[expert] : 0.0f));
  }
  sum.raise_peak(reduce_block(sum.peak, Max()));
  const float total = reduce_block(sum.total, Sum()) + TINY_TOTAL;
  if (threadIdx.x == 0) log_totals[blockIdx.x] = (sigmoids ? 0.0f : sum.peak) + logf(total);
  ACROSS_ROW(expert, experts, 1)
    scores[expert] = (sigmoids ? scores[expert] : __expf(scores[expert] + (bias ? bias[expert] : 0.0f) - sum.peak)) / total;
}

// What turns a token's scores into weights, but for the scale.
INLINE float divisor(const float* scores, float log_total, const int* picks, i64 each, i64 renormalise, i64 sigmoids) {
  if (!renormalise) return sigmoids ? __expf(-log_total) : 1.0f;
  float total = 0;
  for (int turn = 0; turn < each; ++turn) total += scores[picks[turn]];
  return total + TINY_TOTAL;
}

// A block for each expert. Each warp takes a range of the picks: it counts them, and then places them.
KERNEL sort_picks(i64 experts, const float* __restrict__ scores, const float* __restrict__ log_totals,
                  const int* __restrict__ picks, i64 each, i64 token_count, i64 renormalise, i64 sigmoids,
                  double scale, int* places, int* tokens, int* owners, float* weights, int* starts, double* sums) {
  __shared__ int of_warp[32];
  const int expert = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32, warps = blockDim.x / 32;
  const i64 count = token_count * each, first = count * warp / warps, stop = count * (warp + 1) / warps;
  int lower = 0, own = 0;
  for (i64 pick = first + lane; pick < stop; pick += 32) {
    lower += picks[pick] < expert;
    own += picks[pick] == expert;
  }
  own = reduce_lanes<32>(own, Sum());
  if (lane == 0) of_warp[warp] = own;
  double score = 0, squares = 0;
  ACROSS_ROW(token, token_count, 1) score += scores[token * experts + expert];
  if (expert == 0) ACROSS_ROW(token, token_count, 1) squares += log_totals[token] * log_totals[token];
  score = reduce_block(score, Sum());
  squares = reduce_block(squares, Sum());
  int next = reduce_block(lower, Sum());
  if (threadIdx.x == 0) {
    sums[expert] += score;
    starts[expert] = next;
    if (expert == 0) starts[experts] = count, sums[experts] += squares;
  }
  for (int earlier = 0; earlier < warp; ++earlier) next += of_warp[earlier];
  for (i64 pick = first + lane; pick - lane < stop; pick += 32) {
    const bool ours = pick < stop && picks[pick] == expert;
    const u32 found = __ballot_sync(ALL_LANES, ours);
    if (ours) {
      const int place = next + __popc(found & ((1u << lane) - 1)), token = pick / each;
      const float* row = scores + token * experts;
      places[pick] = place;
      tokens[place] = token;
      owners[place] = expert;
      const float total = divisor(row, log_totals[token], picks + token * each, each, renormalise, sigmoids);
      weights[place] = row[expert] / total * (float)scale;
    }
    next += __popc(found);
  }
}

// A block for each token. The reduction stands between the reads of the scores and the writes.
KERNEL route_backward(i64 experts, float* scores, const float* log_totals, const int* picks, i64 each,
                      const int* places, const float* d_weights, i64 first_row, i64 rows, i64 renormalise,
                      i64 sigmoids, double scale, const float* d_sums) {
  scores += blockIdx.x * experts;
  picks += blockIdx.x * each;
  places += blockIdx.x * each;
  const float log_total = log_totals[blockIdx.x], to_sigmoid = sigmoids ? __expf(log_total) : 0.0f;
  const float total = divisor(scores, log_total, picks, each, renormalise, sigmoids);
  float mean = 0, of_picks = 0;
  for (int turn = 0; turn < each; ++turn) {
    const i64 row = places[turn] - first_row;
    if (0 <= row && row < rows) of_picks += d_weights[row] * (float)scale * scores[picks[turn]] / total;
  }
  ACROSS_ROW(expert, experts, 1) mean += scores[expert] * d_sums[expert];
  mean = reduce_block(mean, Sum()) - 2 * d_sums[experts] * log_total;
  ACROSS_ROW(expert, experts, 1) {
    float slope = d_sums[expert] - mean - (renormalise || sigmoids ? 0.0f : of_picks);
    for (int turn = 0; turn < each; ++turn) {
      if (picks[turn] != expert) continue;
      const i64 row = places[turn] - first_row;
      const float own = 0 <= row && row < rows ? d_weights[row] * (float)scale : 0.0f;
      slope += (own - (renormalise ? of_picks : 0.0f)) / total;
    }
    scores[expert] *= slope * (1 - scores[expert] * to_sigmoid);
  }
}

INLINE int first_row_of(const int* experts, int rows, int expert) {
  int low = 0;
  for (int high = rows; low < high;) {
    const int middle = (low + high) / 2;
    if (experts[middle] < expert) low = middle + 1;
    else high = middle;
  }
  return low;
}

// A row of blocks for each expert.
KERNEL expert_bias_backward(const T* __restrict__ d_out, float* d_biases, i64 width, const int* experts, i64 first,
                            const float* weights, i64 rows) {
  const int start = first_row_of(experts, rows, first + blockIdx.x);
  const int stop = first_row_of(experts, rows, first + blockIdx.x + 1);
  d_biases += blockIdx.x * width;
  for (int c = (blockIdx.y * blockDim.x + threadIdx.x) * F; c < width; c += gridDim.y * blockDim.x * F) {
    Floats<F> total = load<F>(d_biases + c);
    for (int row = start; row < stop; ++row)
      total = total + load<F>(d_out + row * width + c) * (weights ? weights[row] : 1.0f);
    store(d_biases + c, total);
  }
}

// The rest have a block for each row of their result.
KERNEL add_expert_bias(T* x, const T* biases, i64 width, const int* experts, i64 first, const float* weights) {
  x += blockIdx.x * width;
  biases += (experts[blockIdx.x] - first) * width;
  const float weight = weights ? weights[blockIdx.x] : 1.0f;
  ACROSS_ROW(c, width, V) store(x + c, load<V>(x + c) + load<V>(biases + c) * weight);
}

KERNEL expert_bias_dots(const T* d_out, const T* biases, i64 width, const int* experts, i64 first, float* d_weights) {
  biases += (experts[blockIdx.x] - first) * width;
  float total = 0;
  ACROSS_ROW(c, width, V) total += dot(load<V>(d_out + blockIdx.x * width + c), load<V>(biases + c));
  total = reduce_block(total, Sum());
  if (threadIdx.x == 0) d_weights[blockIdx.x] += total;
}

KERNEL sum_picks(const T* __restrict__ x, T* __restrict__ out, i64 width, const int* places, i64 each,
                 i64 first_row, i64 rows, i64 accumulate) {
  ACROSS_ROW(c, width, V) {
    Floats<V> total = {};
    if (accumulate) total = load<V>(out + blockIdx.x * width + c);
    for (int turn = 0; turn < each; ++turn) {
      const i64 row = places[blockIdx.x * each + turn] - first_row;
      if (0 <= row && row < rows) total = total + load<V>(x + row * width + c);
    }
    store(out + blockIdx.x * width + c, total);
  }
}

// Both keep a NaN.
INLINE float at_most(float x, float limit) { return x > limit ? limit : x; }
INLINE float within(float x, float limit) { return x < -limit ? -limit : at_most(x, limit); }

KERNEL weighted_swiglu(const T* __restrict__ gate_up, T* __restrict__ out, i64 width, const float* weights,
                       double alpha, double limit, double shift, double cubic, i64 squash) {
  gate_up += blockIdx.x * 2 * width;
  const float weight = squash ? sigmoid(weights[blockIdx.x]) : weights[blockIdx.x];
  ACROSS_ROW(c, width, V) {
    Floats<V> gate = load<V>(gate_up + c), up = load<V>(gate_up + width + c);
    EACH(k, V) {
      gate[k] = at_most(gate[k], limit);
      gate[k] *= sigmoid(gate[k] * ((float)alpha + (float)cubic * gate[k] * gate[k]));
      up[k] = within(up[k], limit) + (float)shift;
    }
    store(out + blockIdx.x * width + c, gate * up * weight);
  }
}

KERNEL weighted_swiglu_backward(const T* __restrict__ d_out, T* gate_up, i64 width, float* weights, double alpha,
                                double limit, double shift, double cubic, i64 squash) {
  gate_up += blockIdx.x * 2 * width;
  const float weight = squash ? sigmoid(weights[blockIdx.x]) : weights[blockIdx.x], most = limit;
  float d_weight = 0;
  ACROSS_ROW(c, width, V) {
    Floats<V> passed = load<V>(d_out + blockIdx.x * width + c), slope, up_slope;
    Floats<V> gate = load<V>(gate_up + c), up = load<V>(gate_up + width + c);
    EACH(k, V) {
      const float g = at_most(gate[k], most), bend = (float)cubic * g * g;
      const float openness = sigmoid(g * ((float)alpha + bend));
      passed[k] *= openness;
      slope[k] = gate[k] > most ? 0.0f : 1 + g * ((float)alpha + 3 * bend) * (1 - openness);
      gate[k] = g;
      up_slope[k] = fabsf(up[k]) > most ? 0.0f : gate[k];
      up[k] = within(up[k], most) + (float)shift;
    }
    d_weight += dot(passed * gate, up);
    store(gate_up + c, passed * weight * up * slope);
    store(gate_up + width + c, passed * weight * up_slope);
  }
  d_weight = reduce_block(d_weight, Sum());
  if (threadIdx.x == 0) weights[blockIdx.x] = squash ? d_weight * weight * (1 - weight) : d_weight;
}
