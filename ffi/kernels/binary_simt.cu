// Matrix products and convolutions of packed signs by XOR and population count, as in BinaryNet.
//
//   a (image, y, x, TAP_WORDS),  b (WORDS, COLUMNS),  thresholds (COLUMNS), read only if PACKED
//
// A warp computes WARP_ROWS rows, and each lane LANE_COLUMNS columns of them, from tiles in shared memory. The
// population count is the slowest instruction, so a carry-save adder folds two words into one count. Beside each word
// of a stand the bits that count, which leaves out spare bits, and padding when PAD_VALUE is 0.
#include "binary_window.cuh"

constexpr int THREADS = 32 * WARPS, TILE_ROWS = WARPS * WARP_ROWS, TILE_COLUMNS = 32 * LANE_COLUMNS;
constexpr int COLUMN_TILES = ceil_div(COLUMNS, TILE_COLUMNS), TILES = ceil_div(ROWS, TILE_ROWS) * COLUMN_TILES;

extern "C" __global__ __launch_bounds__(THREADS, 1) void kernel(
    const u32* a, const u32* b, const int* thresholds, u32* out, const __grid_constant__ Batch batch) {
  __shared__ __align__(16) uint2 rows[TILE_ROWS][STEP];  // Signs, and the bits that count.
  __shared__ u32 columns[STEP][TILE_COLUMNS];
  const u32 item = blockIdx.x / TILES, tile = blockIdx.x % TILES;
  const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * WARP_ROWS;
  const int tile_row = tile / COLUMN_TILES * TILE_ROWS, tile_column = tile % COLUMN_TILES * TILE_COLUMNS;
  a += batch.item(0, item) * A_SIZE;
  b += batch.item(1, item) * WORDS * COLUMNS;

  // The signs that differ number 2 twos + popcount(units).
  u32 units[WARP_ROWS][LANE_COLUMNS] = {};
  int twos[WARP_ROWS][LANE_COLUMNS] = {}, counted[WARP_ROWS] = {};
  for (int first = 0; first < WORDS; first += STEP) {
#pragma unroll
    for (int r = 0; r < WARP_ROWS; ++r)
#pragma unroll
      for (int part = 0; part < STEP; part += 32) {
        const int word = first + part + lane;
        const u32* from;
        const bool inside = Window::of_row(a, tile_row + warp_row + r).find(word, from);
        const u32 used = inside || (PAD_VALUE != 0 && word < WORDS) ? used_bits(word) : 0;
        rows[warp_row + r][part + lane] = make_uint2(inside ? __ldg(from) : PAD_VALUE > 0 ? ~0u : 0, used);
        counted[r] += __popc(used);
      }
#pragma unroll
    for (int part = 0; part < STEP * TILE_COLUMNS; part += THREADS) {
      const int k = (part + threadIdx.x) / TILE_COLUMNS, c = (part + threadIdx.x) % TILE_COLUMNS;
      const bool inside = first + k < WORDS && tile_column + c < COLUMNS;
      columns[k][c] = inside ? __ldg(b + i64(first + k) * COLUMNS + tile_column + c) : 0;
    }
    __syncthreads();
    const int count = WORDS % STEP == 0 ? STEP : min(STEP, WORDS - first);
#pragma unroll 4
    for (int k = 0; k < count; k += 2)
#pragma unroll
      for (int r = 0; r < WARP_ROWS; ++r) {
        const uint4 pair = *reinterpret_cast<const uint4*>(&rows[warp_row + r][k]);
#pragma unroll
        for (int c = 0; c < LANE_COLUMNS; ++c) {
          const u32 x = (pair.x ^ columns[k][32 * c + lane]) & pair.y;
          const u32 y = (pair.z ^ columns[k + 1][32 * c + lane]) & pair.w;
          twos[r][c] += __popc((x & y) | (units[r][c] & (x | y)));
          units[r][c] ^= x ^ y;
        }
      }
    __syncthreads();
  }

  thresholds += batch.item(2, item) * COLUMNS;
#pragma unroll
  for (int r = 0; r < WARP_ROWS; ++r) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) counted[r] += __shfl_xor_sync(~0u, counted[r], distance);
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; ++c)
      store_row(out + item * RESULT_SIZE, thresholds, tile_row + warp_row + r, tile_column + 32 * c,
                counted[r] - 4 * twos[r][c] - 2 * __popc(units[r][c]));
  }
}
