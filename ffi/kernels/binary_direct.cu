// Small or thin matrix products of packed signs, in one launch with no preparation.
//
//   a (ROWS, WORDS),  b (WORDS, COLUMNS),  thresholds (COLUMNS), read only if PACKED
//
// Such a product takes as long as reading b, or as one round trip to memory. So a block takes 32 columns, its warps
// split the words among them, and operands go straight from global memory to tensor cores. Those are nearly idle, and
// count the signs that differ with two AND products, which spares counting the operands' ones.
// A long sum is shared among PARTS blocks, and the result is then (PARTS, ROWS, COLUMNS) for the caller to add up.
#include "binary.cuh"
#include "mma.cuh"

constexpr int TILE_ROWS = 16 * PATCHES_DOWN, ROW_TILES = ceil_div(ROWS, TILE_ROWS);
constexpr int TILES = ROW_TILES * ceil_div(COLUMNS, 32), STEPS = ceil_div(WORDS, 16 * WARPS * PARTS);

extern "C" __global__ __launch_bounds__(32 * WARPS, 1) void kernel(
    const u32* a, const u32* b, const int* thresholds, u32* out, const __grid_constant__ Batch batch) {
  __shared__ __align__(16) int partial[WARPS][TILE_ROWS][36];
  const u32 item = blockIdx.x / TILES / PARTS, part = blockIdx.x / TILES % PARTS, tile = blockIdx.x % TILES;
  const int lane = threadIdx.x % 32, g = lane / 4, q = lane % 4, warp = warp_index();
  const int tile_row = tile % ROW_TILES * TILE_ROWS, tile_column = tile / ROW_TILES * 32;
  const int column = tile_column + 4 * g;
  a += batch.item(0, item) * ROWS * WORDS;
  b += batch.item(1, item) * WORDS * COLUMNS + column;

  // Any order will do if it is kept throughout. So a lane takes four words in a row, and four columns, one a product.
  int differing[PATCHES_DOWN][4][4] = {};
#pragma unroll(PATCHES_DOWN <= 2 ? 2 : 1)
  for (int step = 0; step < STEPS; ++step) {
    const int first = 16 * ((part * STEPS + step) * WARPS + warp) + 4 * q;
    u32 columns[4][4], rows[PATCHES_DOWN][2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      load_words<COLUMNS>(columns[i], b + i64(first + i) * COLUMNS, first + i < WORDS ? COLUMNS - column : 0);
#pragma unroll
    for (int i = 0; i < 2 * PATCHES_DOWN; ++i)
      load_words<WORDS>(rows[i / 2][i % 2], a + i64(min(tile_row + 8 * i + g, ROWS - 1)) * WORDS + first,
                        WORDS - first);
#pragma unroll
    for (int m = 0; m < PATCHES_DOWN; ++m)
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
        u32 plus[4], minus[4];
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          const u32 word = rows[m][r % 2][k + r / 2], used = used_bits(first + k + r / 2);
          plus[r] = word & used, minus[r] = ~word & used;
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          mma_and_popc(differing[m][j], plus, ~columns[k][j], ~columns[k + 1][j]);
          mma_and_popc(differing[m][j], minus, columns[k][j], columns[k + 1][j]);
        }
      }
  }

#pragma unroll
  for (int m = 0; m < PATCHES_DOWN; ++m)
#pragma unroll
    for (int r = 0; r < 4; ++r)
      *reinterpret_cast<int4*>(&partial[warp][16 * m + r / 2 * 8 + g][8 * q + r % 2 * 4]) =
          make_int4(differing[m][0][r], differing[m][1][r], differing[m][2][r], differing[m][3][r]);
  __syncthreads();
  thresholds += batch.item(2, item) * COLUMNS;
  for (int row = warp; row < min(TILE_ROWS, ROWS); row += WARPS) {
    int total = 0;
#pragma unroll
    for (int i = 0; i < WARPS; ++i) total += partial[i][row][lane];
    store_row(out + blockIdx.x / TILES * RESULT_SIZE, thresholds, tile_row + row, tile_column,
              (part ? 0 : LENGTH) - 2 * total);
  }
}
