// Matrix products and convolutions of packed signs on 1-bit tensor cores, with mma.sync.
//
//   a        (image, y, x, TAP_WORDS), gathered into rows while tiles load (binary_window.cuh)
//   b        (WORDS, COLUMNS), as the caller has it: one 16-byte read feeds a word to four products
//   offsets  (KINDS, COLUMNS padded to 32)
//
// One AND product gives the sums (binary_patch.cuh), and a product with a column of ones counts each row's ones.
// Padding loads as zero bits, which mean -1. What the true padding adds to that depends only on the column and on the
// window's kind of place at the border, so it is part of the offsets and costs the inner loop nothing.
//
// Where tiles are few and sums long, PARTS blocks share a tile's words. The result is then (PARTS, ROWS, COLUMNS).
#include "binary_patch.cuh"
#include "binary_window.cuh"
#include "mma.cuh"

constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS;
constexpr int TILE_ROWS = 16 * PATCHES_DOWN * WARPS_DOWN, TILE_COLUMNS = 32 * PATCHES_ACROSS * WARPS_ACROSS;
constexpr int STEP = 16, STEPS = ceil_div(WORDS, STEP * PARTS);
constexpr int LOADING_STEPS = STEPS < STAGES ? 0 : STEPS - STAGES + 1;
constexpr bool ENDS_HALFWAY = PARTS == 1 && ceil_div(WORDS, 8) % 2 != 0;
constexpr int B_STRIDE = TILE_COLUMNS + (STRAIGHT ? 4 : 8);  // Either keeps reads free of bank conflicts.
constexpr int A_WORDS = TILE_ROWS * STEP, STAGE_WORDS = A_WORDS + STEP * B_STRIDE;
constexpr int A_COPY = TAP_WORDS % 4 == 0 ? 4 : TAP_WORDS % 2 == 0 ? 2 : 1;  // Words in one copy.
constexpr int B_COPY = COLUMNS % 4 == 0 ? 4 : COLUMNS % 2 == 0 ? 2 : 1;
constexpr int LOADED_ROWS = TILE_ROWS * 4 / THREADS;  // Four threads load a row.

extern "C" __global__ __launch_bounds__(THREADS, 2) void kernel(
    const u32* a, const u32* b, const int* __restrict__ offsets, u32* out, const __grid_constant__ Batch batch) {
  extern __shared__ __align__(128) u32 stages[];
  const auto tile = BandedTile<ROWS, COLUMNS, TILE_ROWS, TILE_COLUMNS, BAND>::at(blockIdx.x);
  const int item = tile.item / PARTS, first_word = tile.item % PARTS * STEPS * STEP;
  const int thread = threadIdx.x, lane = thread % 32, g = lane / 4, q = lane % 4, warp = warp_index();
  const int warp_row = warp / WARPS_ACROSS * 16 * PATCHES_DOWN, warp_column = warp % WARPS_ACROSS * 32 * PATCHES_ACROSS;
  a += batch.item(0, item) * A_SIZE;
  b += batch.item(1, item) * WORDS * COLUMNS;

  Window windows[LOADED_ROWS];
#pragma unroll
  for (int i = 0; i < LOADED_ROWS; ++i) windows[i] = Window::of_row(a, tile.row + (thread + i * THREADS) / 4);

  auto load = [&](int step) {
    const u32 stage = shared_address(stages + step % STAGES * STAGE_WORDS), first = first_word + step * STEP;
#pragma unroll(TAPS == 1 ? 4 : 1)
    for (int part = 0; part < 4 / A_COPY; ++part)
#pragma unroll
      for (int i = 0; i < LOADED_ROWS; ++i) {
        const int word = (4 * part + q) * A_COPY;
        const u32* from;
        const bool inside = windows[i].find(first + word, from);
        const u32 to = stage + swizzled<4 * STEP>(thread / 4, word / 4) + word % 4 * 4 + i * THREADS * STEP;
        copy_async<4 * A_COPY>(to, from, inside ? 4 * A_COPY : 0);
      }
    constexpr int ACROSS = TILE_COLUMNS / B_COPY, DOWN = THREADS / ACROSS;
    const int row = thread / ACROSS, column = thread % ACROSS * B_COPY;
    const u32* from = b + i64(first + row) * COLUMNS + tile.column + column;
#pragma unroll
    for (int down = 0; down < STEP; down += DOWN) {
      const bool inside = (WORDS == PARTS * STEPS * STEP || first + row + down < WORDS) &&
                          (COLUMNS % TILE_COLUMNS == 0 || tile.column + column < COLUMNS);
      const u32 to = stage + 4 * (A_WORDS + (row + down) * B_STRIDE + column);
      copy_async<4 * B_COPY>(to, from + i64(down) * COLUMNS, inside ? 4 * B_COPY : 0);
    }
  };

  // A product needs its two words of b in neighbouring registers. Complementing them puts them there once, where ptxas
  // would move them for every product. So the count is of a row's ones that the column lacks.
  int unshared[PATCHES_DOWN][PATCHES_ACROSS][4][4] = {};
  int ones[ceil_div(PATCHES_DOWN, 2)][4] = {};  // Even and odd patches count into even and odd columns.
  auto multiply = [&](int step, bool loading) {
    copy_wait<STAGES - 2>();
    __syncthreads();
    const u32* stage = stages + step % STAGES * STAGE_WORDS;
#pragma unroll
    for (int k = 0; k < STEP; k += 8) {
      if (ENDS_HALFWAY && !loading && k != 0 && step == STEPS - 1) break;
      u32 columns[PATCHES_ACROSS][2][4];
#pragma unroll
      for (int n = 0; n < PATCHES_ACROSS; ++n)
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const u32* from = stage + A_WORDS + (k + 4 * half + q) * B_STRIDE + warp_column + 32 * n + patch_column(0, g);
          const uint4 four = *reinterpret_cast<const uint4*>(from);
          u32(&to)[4] = columns[n][half];
          to[0] = ~four.x, to[1] = ~four.y, to[2] = ~four.z, to[3] = ~four.w;
        }
#pragma unroll
      for (int m = 0; m < PATCHES_DOWN; ++m) {
        u32 rows[4];
        const u32 place = swizzled<4 * STEP>(warp_row + 16 * m + lane % 16, k / 4 + lane / 16);
        load_matrices(rows, shared_address(stage) + place);
#pragma unroll
        for (int r = 0; r < 4; ++r) rows[r] &= used_bits(first_word + step * STEP + k + r / 2 * 4 + q);
        const u32 counter = g % 2 == m % 2 ? ~0u : 0;
        mma_and_popc(ones[m / 2], rows, counter, counter);
#pragma unroll
        for (int n = 0; n < PATCHES_ACROSS; ++n)
#pragma unroll
          for (int j = 0; j < 4; ++j) mma_and_popc(unshared[m][n][j], rows, columns[n][0][j], columns[n][1][j]);
      }
    }
    if (loading) load(step + STAGES - 1);  // Here its arithmetic mixes with the products.
    copy_commit();
  };

#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) {
    if (step < STEPS) load(step);
    copy_commit();
  }
#pragma unroll 1
  for (int step = 0; step < LOADING_STEPS; ++step) multiply(step, true);
#pragma unroll 1
  for (int step = LOADING_STEPS; step < STEPS; ++step) multiply(step, false);

  if constexpr (!STRAIGHT) __syncthreads();  // The stages become scratch space.
  offsets += batch.item(2, item) * KINDS * OFFSETS;
  out += tile.item * RESULT_SIZE;
  [[maybe_unused]] u32* scratch = stages + warp * SCRATCH_WORDS;
#pragma unroll
  for (int m = 0; m < PATCHES_DOWN; ++m) {
    const int row = warp_row + 16 * m;
    const RowTerms terms[2] = {{ones[m / 2][m % 2], offsets + i64(window_kind(tile.row + row + g)) * OFFSETS},
                               {ones[m / 2][2 + m % 2], offsets + i64(window_kind(tile.row + row + g + 8)) * OFFSETS}};
#pragma unroll
    for (int n = 0; n < PATCHES_ACROSS; ++n) {
      const int column = warp_column + 32 * n;
      if (COLUMNS % TILE_COLUMNS != 0 && tile.column + column >= COLUMNS) break;
      auto both = [&](int j, int r) { return terms[r / 2].ones - unshared[m][n][j][r]; };
      const Patch patch(tile.column + column, terms, both);
      if constexpr (PACKED)
        patch.pack(stages + (row * TILE_COLUMNS + column) / 32, TILE_COLUMNS / 32);
      else
        patch.store(out, tile.row + row, tile.column + column, scratch, n == 0, n == PATCHES_ACROSS - 1);
    }
  }
  if constexpr (PACKED) {
    __syncthreads();
    store_words<TILE_ROWS, TILE_COLUMNS / 32, THREADS>(out, tile.row, tile.column, stages);
  }
}
