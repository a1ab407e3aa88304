// An approximate matmul that emulates the multiplier one product at a time, on any GPU.
//
//   a (ROWS, DEPTH), b (DEPTH, COLUMNS): floats for a truncated multiplier, codes for a table (see approx.cuh)
//   table (256, 256);   out (split of K, ROWS, COLUMNS)
//
// A warp takes 4 rows, and its lanes take neighbouring columns: b is read in whole lines, a is broadcast, and a warp's
// lookups stay in one row of the table. Each operand is taken apart once for all the products that it enters.
#include "common.cuh"

constexpr int WARPS = 4, THREAD_ROWS = 4, PARTIAL = 64;
constexpr u32 ROW_TILES = ceil_div(ROWS, WARPS * THREAD_ROWS), COLUMN_TILES = ceil_div(COLUMNS, 32 * THREAD_COLUMNS);
constexpr u32 TILES = SPLITS * ROW_TILES * COLUMN_TILES;
constexpr bool IS_TABLE = sizeof(Element) < 4;

DEVICE int multiply(u32 a, u32 b, const Entry* table) {
  const int product = __ldg(table + a % 256 * 256 + b % 256);
  return sizeof(Element) == 2 && (a ^ b) & 256 ? -product : product;
}

// A quarter of the truncated product, so that no step overflows before the result does.
DEVICE float multiply(float a, float b, const Entry*) {
  constexpr u32 MASKS_A[] = A_MASKS, MASKS_B[] = B_MASKS;
  auto significand = [](float x) { return (__float_as_uint(x) & 0x7fffff | 0x800000) >> (24 - KEPT_BITS); };
  auto signed_power = [](float x) { return __uint_as_float(__float_as_uint(x) & 0xff800000); };
  Product kept = 0;
#pragma unroll
  for (int i = 0; i < sizeof(MASKS_A) / 4; ++i)
    kept += Product(significand(a) & MASKS_A[i]) * (significand(b) & MASKS_B[i]);
  return float(kept) * (1.0f / (1ull << 2 * KEPT_BITS)) * signed_power(a) * signed_power(b);
}

DEVICE u32 widen(u16 code) { return code; }
DEVICE u32 widen(u8 code) { return code; }
DEVICE float widen(float x) { return x; }

extern "C" __global__ __launch_bounds__(32 * WARPS, 1) void kernel(
    const Element* __restrict__ a, const Element* __restrict__ b, const Entry* __restrict__ table,
    Sum* __restrict__ out, const __grid_constant__ Batch batch) {
  const u32 item = blockIdx.x / TILES, tile = blockIdx.x % TILES, split = tile / (TILES / SPLITS);
  const u32 row = (tile / COLUMN_TILES % ROW_TILES * WARPS + threadIdx.x / 32) * THREAD_ROWS;
  const u32 column = tile % COLUMN_TILES * 32 * THREAD_COLUMNS + threadIdx.x % 32;
  if (row >= ROWS || column >= COLUMNS) return;
  a += (batch.item(0, item) * ROWS + row) * DEPTH;
  b += batch.item(1, item) * DEPTH * COLUMNS + column;
  auto has_row = [&](int r) { return ROWS % THREAD_ROWS == 0 || (r < ROWS && row + r < ROWS); };
  auto has_column = [&](int c) { return COLUMNS % (32 * THREAD_COLUMNS) == 0 || column + 32 * c < COLUMNS; };

  Sum sums[THREAD_ROWS][THREAD_COLUMNS] = {};
  const u32 end = min(u32(DEPTH), (split + 1) * RUN);
  for (u32 first = split * RUN; first < end; first += PARTIAL) {
    Sum partial[THREAD_ROWS][THREAD_COLUMNS] = {};  // Short sums keep long ones accurate.
#pragma unroll(IS_TABLE ? 4 : 1)
    for (u32 k = first; k < min(end, first + PARTIAL); ++k)
#pragma unroll
      for (int r = 0; r < min(ROWS, THREAD_ROWS); ++r)
#pragma unroll
        for (int c = 0; c < THREAD_COLUMNS; ++c) {
          const Element x = has_row(r) ? a[u64(r) * DEPTH + k] : 0;
          const Element w = has_column(c) ? b[u64(k) * COLUMNS + 32 * c] : 0;
          partial[r][c] += multiply(widen(x), widen(w), table);
        }
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r)
#pragma unroll
      for (int c = 0; c < THREAD_COLUMNS; ++c) sums[r][c] += partial[r][c];
  }

  out += ((u64(item) * SPLITS + split) * ROWS + row) * COLUMNS + column;
#pragma unroll
  for (int r = 0; r < THREAD_ROWS; ++r)
#pragma unroll
    for (int c = 0; c < THREAD_COLUMNS; ++c)
      if (has_row(r) && has_column(c)) out[u64(r) * COLUMNS + 32 * c] = (IS_TABLE ? 1 : 4) * sums[r][c];
}
