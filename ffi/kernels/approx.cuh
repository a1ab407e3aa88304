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

DEVICE u32 bits_of(u8 code) { return code; }
DEVICE u32 bits_of(u16 code) { return code; }
DEVICE u32 bits_of(int x) { return x; }
DEVICE u32 bits_of(float x) { return __float_as_uint(x); }

// Only Hopper and later GPUs have it.
template <typename Float>
DEVICE void add_four(Float* to, Float a, Float b, Float c, Float d) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(a), "f"(b), "f"(c), "f"(d) : "memory");
}

// Stores a warp's sums of 8 rows and WIDTH columns (16 or 32). Quad g holds row g, and `sum(c, i)` is the thread's sum
// of column `c + 4 (lane % 4) + i`, for c = 0 and 16. `rows` and `columns` say how many of them the result has.
// Rows that do not start on 16 bytes go through the warp's `scratch`, so that each store fills whole sectors.
// ADD adds float sums to what is there, in the L2 cache, so that no thread waits for a load.
struct alignas(16) StoreScratch {
  u32 sums[8][36];
};

template <int WIDTH, bool ADD = false, typename T, typename Sums>
DEVICE void store_rows(T* to, i64 pitch, int rows, int columns, StoreScratch& scratch, Sums sum) {
  const int lane = threadIdx.x % 32, g = lane / 4, first = lane % 4 * 4;
#pragma unroll
  for (int c = 0; c < WIDTH; c += 16) {
    const uint4 four = {bits_of(sum(c, 0)), bits_of(sum(c, 1)), bits_of(sum(c, 2)), bits_of(sum(c, 3))};
    if constexpr (COLUMNS % 4) {
      *reinterpret_cast<uint4*>(scratch.sums[g] + c + first) = four;
    } else if (T* own = to + g * pitch + c + first; g < rows && c + first < columns) {
      if constexpr (ADD) add_four(own, sum(c, 0), sum(c, 1), sum(c, 2), sum(c, 3));
      else __stcs(reinterpret_cast<uint4*>(own), four);
    }
  }
  if constexpr (COLUMNS % 4) {
    __syncwarp();
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      if (r >= rows || lane >= min(WIDTH, columns)) continue;
      const T value = reinterpret_cast<const T*>(scratch.sums[r])[lane];
      if constexpr (ADD) atomicAdd(to + r * pitch + lane, value);
      else to[r * pitch + lane] = value;
    }
    __syncwarp();
  }
}

// The column of the result for which the tensor cores' column `n` stands, so that a thread sums four neighbours.
DEVICE u32 column_at(u32 n) { return n / 16 * 16 + n % 8 / 2 * 4 + n / 8 % 2 * 2 + n % 2; }

// Stores a warp's accumulators of 16 rows, whose columns are in that order.
template <bool ADD = false, typename T, int COUNT>
DEVICE void store_sums(T* to, i64 pitch, int rows, int columns, StoreScratch& scratch, const T (&sums)[COUNT]) {
  constexpr int WIDTH = COUNT == 8 ? 16 : 32;
#pragma unroll
  for (int r = 0; r < 2; ++r)
#pragma unroll
    for (int first = 0; first < 2 * COUNT; first += WIDTH)
      store_rows<WIDTH, ADD>(to + 8 * r * pitch + first, pitch, rows - 8 * r, columns - first, scratch,
                             [&](int c, int i) { return sums[(first + c) / 2 + i / 2 * 4 + 2 * r + i % 2]; });
}
