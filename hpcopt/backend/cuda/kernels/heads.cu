// What some families do to the heads before attention, or after it.
#include "common.cuh"

// A block for each token.
KERNEL add_sinks(T* out, i64 dim, i64 heads, i64 pitch, float* lse, i64 lse_pitch, const T* sinks) {
  out += blockIdx.x * pitch;
  lse += blockIdx.x * lse_pitch;
  ACROSS_ROW(c, heads * dim, V)
    store(out + c, load<V>(out + c) * (1 / (1 + __expf(widen(sinks[c / (int)dim]) - lse[c / (int)dim]))));
  __syncthreads();
  ACROSS_ROW(head, heads, 1) {
    const float sink = widen(sinks[head]);
    lse[head] = fmaxf(lse[head], sink) + logf(1 + __expf(-fabsf(lse[head] - sink)));
  }
}

// A row of blocks for each head. Each block leaves one of `partials` [blocks, heads].
KERNEL sinks_backward(const T* d_out, const T* out, i64 dim, i64 tokens, i64 d_pitch, i64 pitch, const float* lse,
                      i64 lse_pitch, const T* sinks, float* partials) {
  const i64 head = blockIdx.y;
  float total = 0;
  ACROSS_GRID(i, tokens * dim, V) {
    const i64 token = i / dim, c = head * dim + i % dim;
    const float weight = __expf(widen(sinks[head]) - lse[token * lse_pitch + head]);
    total -= weight * dot(load<V>(d_out + token * d_pitch + c), load<V>(out + token * pitch + c));
  }
  total = reduce_block(total, Sum());
  if (threadIdx.x == 0) partials[blockIdx.x * gridDim.y + head] = total;
}

INLINE void move_feature(T* part, T* joined, bool inverse) {
  if (inverse) *part = *joined;
  else *joined = *part;
}

// A block for each token. `step` is a head's width in `kv`.
KERNEL join_latent(i64 dim, T* queries, T* kv, T* shared, T* qkv, i64 query_pitch, i64 kv_pitch, i64 shared_pitch,
                   i64 heads, i64 step, i64 turning, i64 interleaved, i64 inverse) {
  const int width = heads * dim, plain = dim - turning, half = turning / 2;
  queries += blockIdx.x * query_pitch;
  kv += blockIdx.x * kv_pitch;
  shared += blockIdx.x * shared_pitch;
  T *q = qkv + (i64)blockIdx.x * 3 * width, *k = q + width, *v = k + width;
  ACROSS_ROW(i, width, 1) {
    const int head = i / (int)dim, c = i % (int)dim;
    const int from = c >= turning ? c - turning : plain + (interleaved ? c % half * 2 + c / half : c);
    move_feature(queries + head * dim + from, q + i, inverse);
    if (plain + c < step) move_feature(kv + head * step + plain + c, v + i, inverse);
    else if (!inverse) put(v + i, 0.0f);
    if (c >= turning) move_feature(kv + head * step + from, k + i, inverse);
    else if (!inverse) k[i] = shared[from - plain];
    else if (head == 0) {
      float total = 0;
      for (int at = c; at < width; at += dim) total += widen(k[at]);
      put(shared + from - plain, total);
    }
  }
}
