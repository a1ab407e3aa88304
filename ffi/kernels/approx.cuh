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

// Stores the sums of columns `column` to `column + 3`, as far as COLUMNS goes. Tiles have TILE columns.
template <int TILE, typename T>
DEVICE void store_four(T* to, u32 column, const T (&sums)[4]) {
  constexpr int WIDTH = COLUMNS % 4 == 0 ? 4 : COLUMNS % 2 == 0 ? 2 : 1;
  struct alignas(4 * WIDTH) Vector {
    T at[WIDTH];
  };
#pragma unroll
  for (int i = 0; i < 4; i += WIDTH) {
    Vector vector;
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) vector.at[j] = sums[i + j];
    if (COLUMNS % TILE == 0 || column + i < COLUMNS) *reinterpret_cast<Vector*>(to + i) = vector;
  }
}
