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

DEVICE int bits_of(int x) { return x; }
DEVICE int bits_of(float x) { return __float_as_int(x); }

// Stores the sums of columns `column` to `column + 3`, as far as COLUMNS goes. Tiles have TILE columns.
template <int TILE, typename T>
DEVICE void store_four(T* to, u32 column, const T (&sums)[4]) {
  constexpr int WIDTH = COLUMNS % 4 == 0 ? 4 : COLUMNS % 2 == 0 ? 2 : 1;
#pragma unroll
  for (int i = 0; i < 4; i += WIDTH) {
    if (COLUMNS % TILE && column + i >= COLUMNS) break;
    auto at = [&](int j) { return bits_of(sums[i + j]); };
    if constexpr (WIDTH == 4) __stcs(reinterpret_cast<int4*>(to), make_int4(at(0), at(1), at(2), at(3)));
    else if constexpr (WIDTH == 2) __stcs(reinterpret_cast<int2*>(to + i), make_int2(at(0), at(1)));
    else to[i] = sums[i];
  }
}
