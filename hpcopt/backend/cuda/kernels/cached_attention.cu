// Attention of single tokens to a KV cache, with a running softmax over tiles of keys.
#include "common.cuh"

// A block for each token and query head. Each thread scores one key of a tile. Then teams of threads, each as
// wide as a head, share the tile's values.
KERNEL cached_attention(const T* __restrict__ qkv, const T* __restrict__ cache, T* out, i64 dim, i64 queries,
                        i64 kv, const int* edges, i64 window, double scale, double cap, i64 query_pitch,
                        i64 pitch, float* lse) {
  __shared__ float weights[CACHE_TILE], team_sums[CACHE_TILE * V];
  const i64 token = blockIdx.x, head = blockIdx.y;
  const int start = edges[2 * token], stop = edges[2 * token + 1];
  const int lanes = dim / V, teams = CACHE_TILE / lanes, team = threadIdx.x / lanes;
  const T* query = qkv + token * query_pitch + head * dim;
  const T* keys = cache + head / (queries / kv) * dim;
  const T* values = keys + pitch - kv * dim + threadIdx.x % lanes * V;

  Denominator sum;
  Floats<V> total = {};
  for (int first = window && stop - start > window ? stop - window : start; first < stop; first += CACHE_TILE) {
    const int count = stop - first < CACHE_TILE ? stop - first : CACHE_TILE;
    const bool has_key = (int)threadIdx.x < count;
    float score = LOWEST;
    if (has_key) {
      const T* key = keys + (first + threadIdx.x) * pitch;
      score = 0;
      _Pragma("unroll 4") for (int c = 0; c < (int)dim; c += V) score += dot(load<V>(query + c), load<V>(key + c));
      score = capped(score * (float)scale, cap);
    }
    // The reduction's barriers also keep the weights of the tile before until all have read them.
    const float peak = fmaxf(sum.peak, reduce_block(score, Max()));
    total = total * __expf(sum.peak - peak);
    sum.raise_peak(peak);
    const float weight = has_key ? __expf(score - peak) : 0.0f;
    weights[threadIdx.x] = weight;
    sum.total += weight;
    __syncthreads();
    if (team < teams) {
      _Pragma("unroll 4") for (int key = team; key < count; key += teams)
        total = total + load<V>(values + (first + key) * pitch) * weights[key];
    }
  }

  EACH(k, V) team_sums[threadIdx.x * V + k] = total[k];
  const float denominator = reduce_block(sum.total, Sum());
  if (lse && threadIdx.x == 0) lse[token * queries + head] = sum.peak + logf(denominator);
  ACROSS_ROW(c, dim, 1) {
    float x = 0;
    for (int other = 0; other < teams; ++other) x += team_sums[other * dim + c];
    put(out + (token * queries + head) * dim + c, x / denominator);
  }
}
