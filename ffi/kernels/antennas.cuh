// Reads a few antennas from a dense row of any length, which is aligned only as far as that length implies.
#pragma once
#include "common.cuh"

// The Vector at `offset`, a multiple of its size. Bytes past the row's end are zeros.
template <class Vector, int ROW_BYTES>
DEVICE Vector load_antennas(const char* row, int offset) {
  if constexpr (ROW_BYTES % sizeof(Vector) == 0) return __ldg((const Vector*)(row + offset));
  union {
    u32 words[sizeof(Vector) / 4];
    Vector vector;
  } bytes = {};
#pragma unroll
  for (int i = 0; i < sizeof(Vector); i += ROW_BYTES % 4 ? 2 : 4) {
    const char* from = row + offset + i;
    if (offset + i < ROW_BYTES)
      bytes.words[i / 4] |= (ROW_BYTES % 4 ? __ldg((const u16*)from) : __ldg((const u32*)from)) << i % 4 * 8;
  }
  return bytes.vector;
}
