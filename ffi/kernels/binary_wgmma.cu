// Large matrix products of packed signs on Hopper, from the operands of binary_prepare.cu.
//
// Blocks are persistent. One thread feeds tiles of 128 x 256 results through the copy engine, 1,024 bits at a step, and
// two warp groups multiply them with one AND product (see RowTerms).
//
// Writing a tile takes about as long as computing it. So a finished tile's counts stay in registers, two to a word, and
// are written a patch at a time while the tensor cores work on the next tile.
#include "binary.cuh"
#include "hopper.cuh"

constexpr int A_BYTES = 128 * 128, STAGE_BYTES = A_BYTES + 256 * 128, STEPS = ceil_div(WORDS, 32), PATCHES = 8;
constexpr int ROW_TILES = ceil_div(ROWS, 128), COLUMN_TILES = ceil_div(COLUMNS, 256), OFFSETS = ceil_div(COLUMNS, 32) * 32;
constexpr u32 TILES = ROW_TILES * COLUMN_TILES;
constexpr bool HOLD = LENGTH < 1 << 16;  // Whether counts fit 16 bits.
constexpr int WRITING_STEPS = !HOLD ? 1 : STEPS < PATCHES ? STEPS : PATCHES;

// Tiles go down bands of BAND row tiles, so that those under way share their operands in the cache.
struct Tile {
  u32 item;
  int row, column;

  static DEVICE Tile at(u32 index) {
    const u32 tile = index % TILES, top = tile / (BAND * COLUMN_TILES) * BAND, within = tile % (BAND * COLUMN_TILES);
    const u32 height = ROW_TILES % BAND == 0 ? BAND : min(u32(BAND), ROW_TILES - top);
    return {index / TILES, int(top + within % height) * 128, int(within / height) * 256};
  }
};

// Where a warp's 16 rows of a tile go.
struct Destination {
  u32* out;
  int row, column;
  RowTerms terms[2];
};

extern "C" __global__ __launch_bounds__(384, 1) void kernel(
    const void*, const void*, const int* ones, const int* offsets, u32* out, const __grid_constant__ Batch batch,
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap turned) {
  extern __shared__ char shared[];
  __shared__ u64 full[STAGES], empty[STAGES];
  __shared__ __align__(16) int scratch[8][SCRATCH_WORDS + 4];
  const u32 stages = (shared_address(shared) + 1023) & ~1023, tiles = TILES * batch.count;
  const int lane = threadIdx.x % 32, warp = warp_index();
  if (threadIdx.x < STAGES) barrier_init(full + threadIdx.x, 1), barrier_init(empty + threadIdx.x, 8);
  fence_async_proxy();
  __syncthreads();

  u32 turn = 0;
  if (warp >= 8) {
    release_registers<24>();
    if (threadIdx.x == 256)
      for (u32 index = blockIdx.x; index < tiles; index += gridDim.x) {
        const Tile tile = Tile::at(index);
        const int a_item = batch.item(0, tile.item), b_item = batch.item(1, tile.item);
#pragma unroll 1
        for (int step = 0; step < STEPS; ++step, ++turn) {
          const u32 s = turn % STAGES;
          barrier_wait(empty + s, (turn / STAGES & 1) ^ 1);
          barrier_expect(full + s, STAGE_BYTES);
          load_box(stages + s * STAGE_BYTES, full + s, a, 128 * step, tile.row, a_item);
          load_box(stages + s * STAGE_BYTES + A_BYTES, full + s, turned, 128 * step, tile.column, b_item);
        }
      }
  } else {
    claim_registers<240>();
    int both[16 * PATCHES];
    u32 held[8 * PATCHES] = {};
    Destination to = {.column = COLUMNS};  // Nothing is held yet.

    auto release_last = [&] {
      if (lane == 0) barrier_arrive(empty + (turn - 1) % STAGES);
    };
    auto multiply = [&](bool first) {
      const u32 stage = stages + turn % STAGES * STAGE_BYTES;
      barrier_wait(full + turn % STAGES, turn / STAGES & 1);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < min(4, ceil_div(WORDS, 8)); ++k)
        and_popc(both, descriptor(stage + warp / 4 * (A_BYTES / 2)) + 2 * k, descriptor(stage + A_BYTES) + 2 * k, k || !first);
      wgmma_commit();
      if (!first) wgmma_wait<1>(), release_last();
      ++turn;
    };
    auto write = [&](int begin, int end) {
#pragma unroll
      for (int p = begin; p < end; ++p)
        store_patch(to.out, to.row, to.column + 32 * p, to.terms, scratch[warp], [&](int j, int r) {
          const int i = 16 * p + 4 * j + r;
          return !HOLD ? both[i] : int(i % 2 ? held[i / 2] >> 16 : held[i / 2] & 0xFFFF);
        });
    };

    for (u32 index = blockIdx.x; index < tiles; index += gridDim.x) {
#pragma unroll
      for (int step = 0; step < WRITING_STEPS; ++step) {
        multiply(step == 0);
        if constexpr (HOLD) write(step * PATCHES / WRITING_STEPS, (step + 1) * PATCHES / WRITING_STEPS);
      }
#pragma unroll 1
      for (int step = WRITING_STEPS; step < STEPS; ++step) multiply(false);

      const Tile tile = Tile::at(index);
      const int* row_ones = ones + batch.item(2, tile.item) * ROWS;
      const int* column_offsets = offsets + batch.item(3, tile.item) * OFFSETS;
      to = {out + tile.item * RESULT_SIZE, tile.row + 16 * warp, tile.column};
#pragma unroll
      for (int half = 0; half < 2; ++half)
        to.terms[half] = {__ldg(row_ones + min(to.row + 8 * half + lane / 4, ROWS - 1)), column_offsets};

      wgmma_wait<0>();
      pin(both);
      release_last();
      if constexpr (HOLD) {
#pragma unroll
        for (int i = 0; i < 8 * PATCHES; ++i) held[i] = __byte_perm(both[2 * i], both[2 * i + 1], 0x5410);
        pin(held);
      } else {
        write(0, PATCHES);
      }
    }
    if constexpr (HOLD) write(0, PATCHES);
  }
}
