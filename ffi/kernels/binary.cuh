// What the products of packed signs share: which bits count, and how results are written.
//
// A set bit is +1. The first operand has ROWS rows and the second COLUMNS columns, of WORDS words each. Those words are
// TAPS runs of LENGTH bits, each starting on a new word; a matrix product has one tap. The result is (ROWS, COLUMNS) of
// int32 or FLOAT32, or if PACKED, (ROWS, ceil(COLUMNS / 32)) words whose bits say which sums reach their threshold.
#pragma once

constexpr int TAP_WORDS = ceil_div(LENGTH, 32), WORDS = TAPS * TAP_WORDS;
constexpr int RESULT_WORDS = PACKED ? ceil_div(COLUMNS, 32) : COLUMNS;
constexpr i64 RESULT_SIZE = i64(ROWS) * RESULT_WORDS;

// The bits of a row's or column's word that hold signs.
DEVICE u32 used_bits(u32 word) {
  return LENGTH % 32 != 0 && word % TAP_WORDS == TAP_WORDS - 1 ? (1u << LENGTH % 32) - 1 : ~0u;
}

DEVICE u32 encode(int sum) { return FLOAT32 ? __float_as_uint(float(sum)) : sum; }

// Four words from `from`, of which the first `count` exist; the rest are zeros. `from` and `count` are multiples of
// every power of two, up to 4 words, that divides STRIDE.
template <int STRIDE>
DEVICE void load_words(u32 (&to)[4], const u32* from, int count) {
  if constexpr (STRIDE % 4 == 0) {
    const uint4 words = count > 0 ? __ldg(reinterpret_cast<const uint4*>(from)) : make_uint4(0, 0, 0, 0);
    to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = i < count ? __ldg(from + i) : 0;
  }
}

// A warp writes 32 sums of one row, from a column that is a multiple of 32.
DEVICE void store_row(u32* out, const int* thresholds, int row, int first_column, int sum) {
  const int lane = threadIdx.x % 32, column = first_column + lane;
  if constexpr (PACKED) {
    const u32 word = __ballot_sync(~0u, column < COLUMNS && sum >= thresholds[column]);
    if (lane == 0 && row < ROWS && column < COLUMNS) out[i64(row) * RESULT_WORDS + column / 32] = word;
  } else if (row < ROWS && column < COLUMNS) {
    out[i64(row) * COLUMNS + column] = encode(sum);
  }
}
