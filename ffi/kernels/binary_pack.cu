// Packs the signs of x (OUTER, LENGTH, INNER) into words (OUTER, ceil(LENGTH / 32), INNER), at the speed of memory.
//
// Elements are read as unsigned integers of type BITS, VECTOR at a time, so one comparison of bit patterns serves
// every dtype: -1 stands for magnitudes above INFINITE (NaN), and for negative values from magnitude NORMAL on.
using Bits = BITS;
constexpr int WORDS = ceil_div(LENGTH, 32);

struct alignas(VECTOR * sizeof(Bits)) Vector {
  Bits elements[VECTOR];
};

DEVICE u32 is_plus(Bits x) {
  constexpr Bits SIGN = Bits(1) << (8 * sizeof(Bits) - 1);
  return (x <= Bits(INFINITE)) | (NORMAL != 0 && Bits(x ^ SIGN) < Bits(NORMAL));
}

// Along the contiguous axis, LANES neighbouring lanes make a word, and each thread has a part in UNROLL words.
DEVICE void pack_rows(const Bits* x, u32* out, i64 warp) {
  constexpr int LANES = 32 / VECTOR;
  const int lane = threadIdx.x % 32, place = lane % LANES * VECTOR;
  const i64 first = warp * UNROLL * VECTOR + lane / LANES;
  const i64 first_row = first / WORDS;
  const u32 first_word = first % WORDS;
  Vector vectors[UNROLL] = {};
  bool inside[UNROLL];
#pragma unroll
  for (int i = 0; i < UNROLL; ++i) {
    const u32 word = first_word + i * VECTOR, at = word % WORDS * 32 + place;
    inside[i] = first + i * VECTOR < i64(OUTER) * WORDS && at < LENGTH;
    if (inside[i]) vectors[i] = *reinterpret_cast<const Vector*>(x + first_row * LENGTH + (word / WORDS * u32(LENGTH) + at));
  }
#pragma unroll
  for (int i = 0; i < UNROLL; ++i) {
    u32 word = 0;
    if constexpr (VECTOR == 1) {
      word = __ballot_sync(~0u, inside[i] && is_plus(vectors[i].elements[0]));
    } else {
#pragma unroll
      for (int j = 0; j < VECTOR; ++j) word |= is_plus(vectors[i].elements[j]) << j;
      word = inside[i] ? word << place : 0;
#pragma unroll
      for (int distance = 1; distance < LANES; distance *= 2) word |= __shfl_xor_sync(~0u, word, distance);
    }
    if (place == 0 && inside[i]) out[first + i * VECTOR] = word;
  }
}

// Along another axis, a thread makes the words of VECTOR neighbouring columns.
DEVICE void pack_columns(const Bits* x, u32* out, i64 thread) {
  const i64 index = thread * VECTOR, outer = index / INNER / WORDS;
  const int first = index / INNER % WORDS * 32;
  if (outer >= OUTER) return;
  x += (outer * LENGTH + first) * INNER + index % INNER;
  u32 words[VECTOR] = {};
#pragma unroll 16
  for (int i = 0; i < 32; ++i) {
    const Vector vector = *reinterpret_cast<const Vector*>(x + i64(LENGTH % 32 ? min(i, LENGTH - 1 - first) : i) * INNER);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) words[j] |= is_plus(vector.elements[j]) << i;
  }
#pragma unroll
  for (int j = 0; j < VECTOR; ++j) out[index + j] = first + 32 > LENGTH ? words[j] & ((1u << LENGTH % 32) - 1) : words[j];
}

extern "C" __global__ __launch_bounds__(THREADS) void kernel(const Bits* x, u32* out, const __grid_constant__ Batch batch) {
  const i64 item = blockIdx.x / BLOCKS, thread = i64(blockIdx.x % BLOCKS) * THREADS + threadIdx.x;
  x += batch.item(0, item) * OUTER * LENGTH * INNER;
  out += item * OUTER * WORDS * INNER;
  if constexpr (INNER == 1)
    pack_rows(x, out, thread / 32);
  else
    pack_columns(x, out, thread);
}
