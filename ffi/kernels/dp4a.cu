// result[i] = c[i] + the dot product of the four int8 in a[i] and b[i], for items of GROUPS words.
//
// It is bound by memory. A thread takes VECTOR words with one load, and a block takes 256 * DEPTH vectors: a piece of
// a long item, or ITEMS_PER_BLOCK short ones.
struct alignas(4 * VECTOR) Words {
  int word[VECTOR];
};
constexpr i64 VECTORS = GROUPS / VECTOR, BLOCKS = ceil_div(VECTORS, 256 * DEPTH);

extern "C" __global__ __launch_bounds__(256) void kernel(
    const Words* __restrict__ a, const Words* __restrict__ b,
#if ACCUMULATE
    const Words* __restrict__ c,
#endif
    Words* __restrict__ result, const __grid_constant__ Batch batch) {
#pragma unroll
  for (u32 turn = 0; turn < DEPTH; ++turn) {
    const u32 slot = 256 * turn + threadIdx.x, extra = BLOCKS == 1 ? slot / u32(VECTORS) : 0;
    const u32 item = blockIdx.x / BLOCKS * ITEMS_PER_BLOCK + extra;
    const i64 i = blockIdx.x % BLOCKS * (256 * DEPTH) + slot - extra * VECTORS;
    if (extra >= ITEMS_PER_BLOCK || item >= batch.count || i >= VECTORS) return;
    const Words x = a[batch.item(0, item) * VECTORS + i], y = b[batch.item(1, item) * VECTORS + i];
    Words sum = {};
#if ACCUMULATE
    sum = c[batch.item(2, item) * VECTORS + i];
#endif
#pragma unroll
    for (int k = 0; k < VECTOR; ++k) sum.word[k] = __dp4a(x.word[k], y.word[k], sum.word[k]);
    result[item * VECTORS + i] = sum;
  }
}
