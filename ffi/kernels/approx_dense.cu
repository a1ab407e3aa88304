// An approximate matmul of few terms on Hopper, as one plain product of the terms that approx_spread.cu has made.
//
// With few terms, making them again in every tile costs more than multiplying them. Here one thread feeds persistent
// blocks through the copy engine, and two warp groups do nothing but multiply, 64 rows each. A launch fills DOWN by
// ACROSS tiles of the result (ROWS, COLUMNS). The last operand is the result of the launch before, if any, to which
// the launch will ADD where they share K. A PAIR of blocks takes two tiles, one above the other (pair.cuh).
//
// Tensor cores round their running sum toward zero, by a share of its size. Registers have no room for a second float32
// sum. So every CARRY stages the leading 8 bits of a float sum move to a bfloat16, and only the exact rest stays.
#include "approx.cuh"
#include "approx_launches.cuh"
#include "pair.cuh"
#include "tiles.cuh"

constexpr int TILE_ROWS = 128, SUMS = TILE_COLUMNS / 2, CONSUMERS = 256, BAND = 16;
constexpr int CARRY = 8;  // A sum of 16,384 positive products is then off by 1.4e-6, and with no carry by 9e-5.
constexpr int CHUNKS = 8, RUN = PIECES * TERMS / CHUNKS;  // A stage holds CHUNKS times 16 bytes of each line.
using Tile = BandedTile<DOWN * TILE_ROWS, ACROSS * TILE_COLUMNS, TILE_ROWS, TILE_COLUMNS, BAND>;
static_assert(BAND % PAIR == 0 && DOWN % PAIR == 0, "a pair's tiles must have the same columns");

struct Shared {
  struct alignas(128) Stage {
    uint4 a[CHUNKS][TILE_ROWS], b[CHUNKS][TILE_COLUMNS];
  } stages[STAGES];
  StoreScratch scratch[CONSUMERS / 32];
  u64 full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Starts a stage's products for the 64 rows from `row`.
DEVICE void multiply(Sum (&sums)[SUMS], const Shared::Stage& stage, int row) {
  const u64 a = plain_descriptor(shared_address(stage.a[0] + row), sizeof(stage.a[0]), 128);
  const u64 b = plain_descriptor(shared_address(stage.b), sizeof(stage.b[0]), 128);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < CHUNKS; i += 2)
    product(sums, advanced(a, i * sizeof(stage.a[0])), advanced(b, i * sizeof(stage.b[0])));
  wgmma_commit();
}

// The leading bits of float sums, two to a word.
struct Leading {
  u32 pairs[SUMS / 2] = {};

  DEVICE float at(int i) const { return __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16); }

  DEVICE void add_to(float (&sums)[SUMS]) const {
#pragma unroll
    for (int i = 0; i < SUMS; ++i) sums[i] += at(i);
  }

  DEVICE void take_from(float (&sums)[SUMS]) {
#pragma unroll
    for (int i = 0; i < SUMS; i += 2) {
      const float first = sums[i] + at(i), second = sums[i + 1] + at(i + 1);
      pairs[i / 2] = __byte_perm(bits_of(first), bits_of(second), 0x7632);
      sums[i] = first - at(i), sums[i + 1] = second - at(i + 1);
    }
  }

  // Integer sums are exact as they are.
  DEVICE void add_to(int (&)[SUMS]) const {}
  DEVICE void take_from(int (&)[SUMS]) {}
};

DEVICE void consume(Shared& shared, const int* launch, Sum* out, const Batch& batch) {
  const int warp = warp_index();
  auto release = [&](u32 turn) { pair_arrive(shared.empty + turn % STAGES); };
  u32 turn = 0;
  for (u32 index = blockIdx.x; index < Tile::COUNT * batch.count; index += gridDim.x) {
    Sum sums[SUMS] = {};
    Leading leading;
    // The groups carry at different times, so that the other one keeps the tensor cores busy.
    int stages = CODES ? RUN : min(RUN, warp < 4 ? CARRY : CARRY / 2);
#pragma unroll 1
    for (int left = RUN;; stages = min(left, CARRY)) {
      pin(sums);
#pragma unroll 1
      for (int stage = 0; stage < stages; ++stage, ++turn) {
        barrier_wait(shared.full + turn % STAGES, turn / STAGES % 2);
        multiply(sums, shared.stages[turn % STAGES], warp / 4 * 64);
        wgmma_wait<1>();
        if (stage) release(turn - 1);
      }
      wgmma_wait<0>();
      pin(sums);
      release(turn - 1);
      if ((left -= stages) == 0) break;
      leading.take_from(sums);
    }
    leading.add_to(sums);

    const Tile tile = Tile::at(index);
    const int row = first_tile(launch, 0) * TILE_ROWS + tile.row + 16 * warp;
    const int column = first_tile(launch, 1) * TILE_COLUMNS + tile.column;
    store_sums<ADD>(out + (u64(tile.item) * ROWS + row) * COLUMNS + column, COLUMNS, ROWS % TILE_ROWS ? ROWS - row : 16,
                    COLUMNS % TILE_COLUMNS ? COLUMNS - column : TILE_COLUMNS, shared.scratch[warp], sums);
  }
}

DEVICE void produce(Shared& shared, const uint4* a, const uint4* b, const Batch& batch) {
  u32 turn = 0;
  for (u32 index = blockIdx.x; index < Tile::COUNT * batch.count; index += gridDim.x) {
    const Tile tile = Tile::at(index);
    const uint4* rows = a + (batch.item(0, tile.item) * DOWN * TILE_ROWS + tile.row) * RUN * CHUNKS;
    const uint4* columns = b + (batch.item(1, tile.item) * ACROSS * TILE_COLUMNS + tile.column) * RUN * CHUNKS;
#pragma unroll 1
    for (u32 step = 0; step < RUN; ++step, ++turn, rows += CHUNKS * TILE_ROWS, columns += CHUNKS * TILE_COLUMNS) {
      Shared::Stage& stage = shared.stages[turn % STAGES];
      u64* const full = shared.full + turn % STAGES;
      barrier_wait(shared.empty + turn % STAGES, turn / STAGES % 2 ^ 1);
      barrier_expect(full, sizeof(stage));
      load_bulk(shared_address(stage.a), full, rows, sizeof(stage.a));
      const u32 own = pair_rank() * (CHUNKS / PAIR);
      pair_load_bulk(shared_address(stage.b[own]), full, columns + own * TILE_COLUMNS, sizeof(stage.b) / PAIR);
    }
  }
}

extern "C" __global__ __cluster_dims__(PAIR, 1, 1) __launch_bounds__(CONSUMERS + 128, 1) void kernel(
    const uint4* a, const uint4* b, const int* launch, const Sum*, Sum* out, const __grid_constant__ Batch batch) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x < STAGES) {
    barrier_init(shared.full + threadIdx.x, 1);
    barrier_init(shared.empty + threadIdx.x, PAIR * CONSUMERS / 32);
    fence_async_proxy();
  }
  pair_sync();
  if (warp_index() >= CONSUMERS / 32) {
    release_registers<24>();
    if (threadIdx.x == CONSUMERS) produce(shared, a, b, batch);
  } else {
    claim_registers<240>();
    consume(shared, launch, out, batch);
    if constexpr (PAIR > 1) pair_sync();
  }
}
