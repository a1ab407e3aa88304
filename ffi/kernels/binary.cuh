// What the products of packed signs share: which bits count, and how results are written.
//
// A set bit is +1. The first operand has ROWS rows and the second COLUMNS columns, of WORDS words each. Those words are
// TAPS runs of LENGTH bits, each run starting on a new word; a matrix product has one tap. The result is (ROWS, COLUMNS)
// of int32 or FLOAT32, or if PACKED, (ROWS, ceil(COLUMNS / 32)) words whose bits say which sums reach their threshold.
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

// Tensor cores compute a patch of 16 x 32 results as four products of 8 columns. Column n of product j stands for this
// column of the patch. Lane 4g + q then holds columns 4q to 4q + 3 and 16 + 4q to 16 + 4q + 3, of rows g and g + 8.
DEVICE int patch_column(int j, int n) { return n % 2 * 16 + n / 2 * 4 + j; }

// Rows that are not aligned to 16 bytes pass through this much shared memory a warp, to be written 32 sums at a time.
constexpr int SCRATCH_STRIDE = 36, SCRATCH_WORDS = !PACKED && COLUMNS % 4 != 0 ? 16 * SCRATCH_STRIDE : 0;

// What a lane's row adds to the count of shared ones. With those counts as `both`, a sum is
//   4 both - 2 ones(row) + offset(column),  where  offset = bits - 2 ones(column),  less the threshold if PACKED.
struct RowTerms {
  int ones;
  const int* offsets;  // Padded to a multiple of 32 columns.
};

// A warp writes a patch. `both(j, r)` is register r of product j.
template <typename Counts>
DEVICE void store_patch(u32* out, int first_row, int first_column, const RowTerms (&terms)[2], int* scratch, Counts both) {
  if (first_column >= COLUMNS) return;
  const int lane = threadIdx.x % 32, g = lane / 4, q = lane % 4;
  u32 bits[2] = {};
#pragma unroll
  for (int side = 0; side < 2; ++side)
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + g + 8 * half, column = first_column + 16 * side + 4 * q;
      const int4 offsets = __ldg(reinterpret_cast<const int4*>(terms[half].offsets + column));
      int sums[4] = {offsets.x, offsets.y, offsets.z, offsets.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[j] += 4 * both(j, 2 * half + side) - 2 * terms[half].ones;
      if constexpr (PACKED) {
#pragma unroll
        for (int j = 0; j < 4; ++j) bits[half] |= u32(sums[j] >= 0) << (16 * side + j);
      } else if constexpr (SCRATCH_WORDS != 0) {
        int* to = scratch + (g + 8 * half) * SCRATCH_STRIDE + 16 * side + 4 * q;
        *reinterpret_cast<int4*>(to) = make_int4(sums[0], sums[1], sums[2], sums[3]);
      } else if (row < ROWS && column < COLUMNS) {
        __stcs(reinterpret_cast<uint4*>(out + i64(row) * COLUMNS + column),
               make_uint4(encode(sums[0]), encode(sums[1]), encode(sums[2]), encode(sums[3])));
      }
    }
  if constexpr (PACKED) {  // Even lanes gather row g, and odd lanes row g + 8.
    u32 word = (q % 2 ? bits[1] : bits[0]) << 4 * q;
    word |= __shfl_xor_sync(~0u, (q % 2 ? bits[0] : bits[1]) << 4 * q, 1);
    word |= __shfl_xor_sync(~0u, word, 2);
    if (COLUMNS % 32 != 0 && first_column + 32 > COLUMNS) word &= (1u << COLUMNS % 32) - 1;
    const int row = first_row + g + 8 * q;
    if (q < 2 && row < ROWS) out[i64(row) * RESULT_WORDS + first_column / 32] = word;
  } else if constexpr (SCRATCH_WORDS != 0) {
    __syncwarp();
#pragma unroll 4
    for (int r = 0; r < 16; ++r) store_row(out, nullptr, first_row + r, first_column, scratch[r * SCRATCH_STRIDE + lane]);
    __syncwarp();
  }
}
