// Helpers of the approximate multipliers' kernels.
//
// A table's operands are codes. A one-byte code indexes the table. A two-byte code is a magnitude, which indexes the
// table, plus 256 if the value is negative.
#pragma once
#include "common.cuh"

template <int COUNT>
struct alignas(4 * COUNT) Words {
  u32 at[COUNT];
};

template <typename Code>
DEVICE u32 code_at(const u32* words, int index) {
  return sizeof(Code) == 1 ? __byte_perm(words[index / 4], 0, 0x4440 + index % 4)
                           : __byte_perm(words[index / 2], 0, index % 2 ? 0x4432 : 0x4410);
}

DEVICE u32 bits_of(int x) { return x; }
DEVICE u32 bits_of(float x) { return __float_as_uint(x); }

// Stores a warp's sums of 8 rows and WIDTH columns (16 or 32). Quad g holds row g, and `sum(c, i)` is the thread's sum
// of column `c + 4 (lane % 4) + i`, for c = 0 and 16. `rows` and `columns` say how many of them the result has.
// Rows that do not start on 16 bytes go through the warp's `scratch`, so that each store fills whole sectors.
struct alignas(16) StoreScratch {
  u32 sums[8][36];
};

template <int WIDTH, typename T, typename Sums>
DEVICE void store_rows(T* to, i64 pitch, int rows, int columns, StoreScratch& scratch, Sums sum) {
  const int lane = threadIdx.x % 32, g = lane / 4, first = lane % 4 * 4;
#pragma unroll
  for (int c = 0; c < WIDTH; c += 16) {
    const uint4 four = {bits_of(sum(c, 0)), bits_of(sum(c, 1)), bits_of(sum(c, 2)), bits_of(sum(c, 3))};
    if constexpr (COLUMNS % 4)
      *reinterpret_cast<uint4*>(scratch.sums[g] + c + first) = four;
    else if (g < rows && c + first < columns)
      __stcs(reinterpret_cast<uint4*>(to + g * pitch + c + first), four);
  }
  if constexpr (COLUMNS % 4) {
    __syncwarp();
#pragma unroll
    for (int r = 0; r < 8; ++r)
      if (r < rows && lane < min(WIDTH, columns)) reinterpret_cast<u32*>(to)[r * pitch + lane] = scratch.sums[r][lane];
    __syncwarp();
  }
}
