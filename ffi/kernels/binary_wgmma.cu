// Large matrix products of packed signs on Hopper, from the operands of binary_prepare.cu.
//
// Blocks are persistent. One thread feeds tiles of 128 x 256 results through the copy engine, 1,024 bits at a step, and
// two warp groups multiply them with one AND product (binary_patch.cuh). A PAIR of blocks takes two tiles, one above the
// other (pair.cuh).
//
// Writing a tile takes about as long as computing it. So a finished tile's counts stay in registers, two to a word, and
// are written a patch at a time while the tensor cores work on the next tile. A warp has only the other group's four
// products to do that in, too little for a trip to memory, so the offsets come with the tile's first step.
#include "binary_patch.cuh"
#include "pair.cuh"

constexpr int A_BYTES = 128 * 128, STAGE_BYTES = A_BYTES + 256 * 128, STEPS = ceil_div(WORDS, 32), PATCHES = 8;
constexpr bool HOLD = LENGTH < 1 << 16;  // Whether counts fit 16 bits.
constexpr int WRITING_STEPS = !HOLD ? 1 : STEPS < PATCHES ? STEPS : PATCHES;
constexpr int LIVE_TILES = STAGES + 2;  // The most that can be loading, multiplying or being written.
constexpr int WARP_SCRATCH = PACKED ? 16 * PATCHES : MISALIGNED ? SCRATCH_WORDS : 4;
using Tiles = BandedTile<ROWS, COLUMNS, 128, 256, BAND>;
static_assert(BAND % PAIR == 0 && Tiles::DOWN % PAIR == 0, "a pair's tiles must have the same columns");

// Where a warp's 16 rows of a tile go.
struct Destination {
  u32* out;
  int row, column;
  RowTerms terms[2];
};

extern "C" __global__ __cluster_dims__(PAIR, 1, 1) __launch_bounds__(384, 1) void kernel(
    const void*, const void*, const int* ones, const int* offsets, u32* out, const __grid_constant__ Batch batch,
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap turned) {
  extern __shared__ char shared[];
  __shared__ u64 full[STAGES], empty[STAGES];
  __shared__ __align__(16) int tile_offsets[LIVE_TILES][256];
  __shared__ __align__(16) u32 scratch[8][WARP_SCRATCH];
  const u32 stages = (shared_address(shared) + 1023) & ~1023, tiles = Tiles::COUNT * batch.count;
  const int warp = warp_index();
  if (threadIdx.x < STAGES) barrier_init(full + threadIdx.x, 1), barrier_init(empty + threadIdx.x, 8 * PAIR);
  fence_async_proxy();
  pair_sync();

  u32 turn = 0;
  if (warp >= 8) {
    release_registers<24>();
    if (threadIdx.x == 256)
      for (u32 index = blockIdx.x, n = 0; index < tiles; index += gridDim.x, ++n) {
        const Tiles tile = Tiles::at(index);
        const int a_item = batch.item(0, tile.item);  // What is prepared has an item for each result.
        const int* own_offsets = offsets + i64(tile.item) * OFFSETS + tile.column;
#pragma unroll 1
        for (int step = 0; step < STEPS; ++step, ++turn) {
          const u32 s = turn % STAGES, offset_bytes = step == 0 ? 4 * min(256, OFFSETS - tile.column) : 0;
          barrier_wait(empty + s, (turn / STAGES & 1) ^ 1);
          barrier_expect(full + s, STAGE_BYTES + offset_bytes);
          load_box(stages + s * STAGE_BYTES, full + s, a, 128 * step, tile.row, a_item);
          const u32 own = pair_rank() * (256 / PAIR);
          pair_load_box(stages + s * STAGE_BYTES + A_BYTES + 128 * own, full + s, turned, 128 * step, tile.column + own,
                        tile.item);
          if (step == 0) load_bulk(shared_address(tile_offsets[n % LIVE_TILES]), full + s, own_offsets, offset_bytes);
        }
      }
  } else {
    claim_registers<240>();
    int both[16 * PATCHES] = {};
    u32 held[8 * PATCHES] = {};
    Destination to = {.column = COLUMNS, .terms = {{0, tile_offsets[0]}, {0, tile_offsets[0]}}};  // Nowhere yet.
    if (warp >= 4) arrive_threads<256>(1);  // The groups take turns, at barriers 1 and 2.

    auto release_last = [&] { pair_arrive(empty + (turn - 1) % STAGES); };
    auto multiply = [&](bool first) {
      const u32 stage = stages + turn % STAGES * STAGE_BYTES;
      barrier_wait(full + turn % STAGES, turn / STAGES & 1);
      sync_threads<256>(1 + warp / 4);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < min(4, ceil_div(WORDS, 8)); ++k)
        and_popc(both, descriptor(stage + warp / 4 * (A_BYTES / 2)) + 2 * k, descriptor(stage + A_BYTES) + 2 * k,
                 k || !first);
      wgmma_commit();
      arrive_threads<256>(2 - warp / 4);
      if (!first) wgmma_wait<1>(), release_last();
      ++turn;
    };
    auto write = [&](int begin, int end) {
      if (to.column >= COLUMNS) return;
#pragma unroll
      for (int p = begin; p < end; ++p) {
        if (COLUMNS % 256 != 0 && to.column + 32 * p >= COLUMNS) break;
        const Patch patch(32 * p, to.terms, [&](int j, int r) {
          const int i = 16 * p + 4 * j + r;
          return !HOLD ? both[i] : int(i % 2 ? held[i / 2] >> 16 : held[i / 2] & 0xFFFF);
        });
        if constexpr (PACKED)
          patch.pack(scratch[warp] + p, PATCHES);
        else
          patch.store(to.out, to.row, to.column + 32 * p, scratch[warp], p == 0, p == PATCHES - 1);
      }
      if (PACKED && end == PATCHES) {
        __syncwarp();
        store_words<16, PATCHES, 32>(to.out, to.row, to.column, scratch[warp]);
        __syncwarp();
      }
    };

    for (u32 index = blockIdx.x, n = 0; index < tiles; index += gridDim.x, ++n) {
#pragma unroll
      for (int step = 0; step < WRITING_STEPS; ++step) {
        multiply(step == 0);
        if constexpr (HOLD) write(step * PATCHES / WRITING_STEPS, (step + 1) * PATCHES / WRITING_STEPS);
      }
#pragma unroll 1
      for (int step = WRITING_STEPS; step < STEPS; ++step) multiply(false);

      const Tiles tile = Tiles::at(index);
      const int* row_ones = ones + i64(tile.item) * ROWS;
      to = {out + tile.item * RESULT_SIZE, tile.row + 16 * warp, tile.column};
#pragma unroll
      for (int half = 0; half < 2; ++half)
        to.terms[half] = {__ldg(row_ones + min(to.row + Patch::row(half), ROWS - 1)), tile_offsets[n % LIVE_TILES]};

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
    if (warp < 4) sync_threads<256>(1);  // The turn that the other group handed over last.
    if constexpr (PAIR > 1) pair_sync();
  }
}
