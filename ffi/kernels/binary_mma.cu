// Matrix products and convolutions of packed signs on 1-bit tensor cores, with mma.sync.
//
//   a        (image, y, x, TAP_WORDS), gathered into rows while tiles load (binary_window.cuh)
//   b        (WORDS, COLUMNS), as the caller has it: one 16-byte read feeds a word to four products
//   offsets  (KINDS, COLUMNS padded to 32)
//
// One AND product gives the sums (see RowTerms), and a product with a column of ones counts each row's ones. Padding
// loads as zero bits, which mean -1. What the true padding adds to that depends only on the column and on the window's
// kind of place at the border, so it is part of the offsets and costs the inner loop nothing.
#include "binary_window.cuh"
#include "mma.cuh"

constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS;
constexpr int TILE_ROWS = 16 * PATCHES_DOWN * WARPS_DOWN, TILE_COLUMNS = 32 * PATCHES_ACROSS * WARPS_ACROSS;
constexpr int COLUMN_TILES = ceil_div(COLUMNS, TILE_COLUMNS), TILES = ceil_div(ROWS, TILE_ROWS) * COLUMN_TILES;
constexpr int STEP = 16, STEPS = ceil_div(WORDS, STEP);
constexpr int B_STRIDE = TILE_COLUMNS + 4, A_WORDS = TILE_ROWS * STEP, STAGE_WORDS = A_WORDS + STEP * B_STRIDE;
constexpr int OFFSETS = ceil_div(COLUMNS, 32) * 32;
constexpr int A_COPY = TAP_WORDS % 4 == 0 ? 4 : TAP_WORDS % 2 == 0 ? 2 : 1;  // Words in one copy.
constexpr int B_COPY = COLUMNS % 4 == 0 ? 4 : COLUMNS % 2 == 0 ? 2 : 1;
constexpr int LOADED_ROWS = TILE_ROWS * 4 / THREADS;  // Four threads load a row.

extern "C" __global__ __launch_bounds__(THREADS, 2) void kernel(
    const u32* a, const u32* b, const int* offsets, u32* out, const __grid_constant__ Batch batch) {
  extern __shared__ __align__(128) u32 stages[];
  const u32 item = blockIdx.x / TILES, tile = blockIdx.x % TILES;
  const int thread = threadIdx.x, lane = thread % 32, g = lane / 4, q = lane % 4, warp = warp_index();
  const int tile_row = tile / COLUMN_TILES * TILE_ROWS, tile_column = tile % COLUMN_TILES * TILE_COLUMNS;
  const int warp_row = warp / WARPS_ACROSS * 16 * PATCHES_DOWN, warp_column = warp % WARPS_ACROSS * 32 * PATCHES_ACROSS;
  a += batch.item(0, item) * A_SIZE;
  b += batch.item(1, item) * WORDS * COLUMNS;

  Window windows[LOADED_ROWS];
#pragma unroll
  for (int i = 0; i < LOADED_ROWS; ++i) windows[i] = Window::of_row(tile_row + (thread + i * THREADS) / 4);

  auto load = [&](int step) {
    if (step < STEPS) {
      const u32 stage = shared_address(stages + step % STAGES * STAGE_WORDS);
#pragma unroll(TAPS == 1 ? 4 : 1)
      for (int part = 0; part < 4 / A_COPY; ++part)
#pragma unroll
        for (int i = 0; i < LOADED_ROWS; ++i) {
          const int word = (4 * part + q) * A_COPY;
          i64 index;
          const bool inside = windows[i].find(step * STEP + word, index);
          const u32 to = stage + swizzled<4 * STEP>((thread + i * THREADS) / 4, word / 4) + word % 4 * 4;
          copy_async<4 * A_COPY>(to, inside ? a + index : a, inside ? 4 * A_COPY : 0);
        }
      constexpr int ACROSS = TILE_COLUMNS / B_COPY, DOWN = THREADS / ACROSS;
      const int column = thread % ACROSS * B_COPY, first = thread / ACROSS;
      const u32* from = b + i64(step * STEP + first) * COLUMNS + tile_column + column;
#pragma unroll 4
      for (int i = 0; i < STEP; i += DOWN) {
        const bool inside = step * STEP + first + i < WORDS && tile_column + column < COLUMNS;
        const u32 to = stage + 4 * (A_WORDS + (first + i) * B_STRIDE + column);
        copy_async<4 * B_COPY>(to, inside ? from + i64(i) * COLUMNS : b, inside ? 4 * B_COPY : 0);
      }
    }
    copy_commit();
  };

  int both[PATCHES_DOWN][PATCHES_ACROSS][4][4] = {}, ones[PATCHES_DOWN][4] = {};
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) load(step);
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step) {
    copy_wait<STAGES - 2>();
    __syncthreads();
    load(step + STAGES - 1);
    const u32* stage = stages + step % STAGES * STAGE_WORDS;
#pragma unroll
    for (int k = 0; k < STEP; k += 8) {
      if (ceil_div(WORDS, 8) % 2 != 0 && k != 0 && step == STEPS - 1) break;
      u32 columns[PATCHES_ACROSS][2][4];
#pragma unroll
      for (int n = 0; n < PATCHES_ACROSS; ++n)
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const u32* from = stage + A_WORDS + (k + 4 * half + q) * B_STRIDE + warp_column + 32 * n + patch_column(0, g);
          *reinterpret_cast<uint4*>(columns[n][half]) = *reinterpret_cast<const uint4*>(from);
        }
#pragma unroll
      for (int m = 0; m < PATCHES_DOWN; ++m) {
        u32 rows[4];
        load_matrices(rows, shared_address(stage) + swizzled<4 * STEP>(warp_row + 16 * m + lane % 16, k / 4 + lane / 16));
#pragma unroll
        for (int r = 0; r < 4; ++r) rows[r] &= used_bits(step * STEP + k + r / 2 * 4 + q);
        mma_and_popc(ones[m], rows, ~0u, ~0u);
#pragma unroll
        for (int n = 0; n < PATCHES_ACROSS; ++n)
#pragma unroll
          for (int j = 0; j < 4; ++j) mma_and_popc(both[m][n][j], rows, columns[n][0][j], columns[n][1][j]);
      }
    }
  }

  if constexpr (SCRATCH_WORDS != 0) __syncthreads();
  int* scratch = reinterpret_cast<int*>(stages) + warp * SCRATCH_WORDS;
  offsets += batch.item(2, item) * KINDS * OFFSETS;
#pragma unroll
  for (int m = 0; m < PATCHES_DOWN; ++m) {
    const int row = tile_row + warp_row + 16 * m;
    const RowTerms terms[2] = {{ones[m][0], offsets + i64(Window::of_row(row + g).kind()) * OFFSETS},
                               {ones[m][2], offsets + i64(Window::of_row(row + g + 8).kind()) * OFFSETS}};
#pragma unroll
    for (int n = 0; n < PATCHES_ACROSS; ++n)
      store_patch(out + item * RESULT_SIZE, row, tile_column + warp_column + 32 * n, terms, scratch,
                  [&](int j, int r) { return both[m][n][j][r]; });
  }
}
