// Approximate matmuls and convolutions as sums of exact products, on Hopper. approx_terms.cuh has the layouts.
//
// One warp group gathers x and fetches or makes the weights' terms, running ahead across tiles. Two others make x's
// terms in registers and multiply, each filling the tensor cores while the other prepares or adds. Tensor cores round
// their running sum toward zero, so a float sum stays in them for one stage only, and is then added in plain float32.
#include "approx_terms.cuh"
#include "hopper.cuh"

constexpr int CONSUMERS = 256, PRODUCERS = 128;
// A lone stage needs no partial sums, and must have none: ptxas 13.0 takes `0 + partial` for the same value in both row
// tiles, though products have overwritten it in between.
constexpr bool PARTIAL = !IS_TABLE && RUN > 1;

// Adds a stage's products to `sums`, or with FRESH puts them there. They may still be under way on return.
template <bool FRESH>
DEVICE void multiply(Sum (&sums)[SUMS], const Shared& shared, u32 slot, u32 row, u32 skew) {
  const u64 weights = plain_descriptor(shared_address(shared.stages[slot].weights), 128, 256);
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    Elements elements(shared.stages[slot], step, row, skew);
#pragma unroll
    for (int p = 0; p < PRODUCTS; ++p) {
      if (reads_again(p)) elements = {shared.stages[slot], step, row, skew};
      u32 a[4];
      elements.term(a, p, shared);
      wgmma_fence();
      product(sums, a, weights + (step * PRODUCTS + p) * PRODUCT_BYTES / 16, !FRESH || step || p);
      wgmma_commit();
      wgmma_wait<1>();  // It frees the registers of earlier terms.
    }
  }
}

DEVICE void consume(Shared& shared, const Element* x, const u32* start, Sum* out, const Batch& batch) {
  u32 turn = 0;
  for (u32 index = blockIdx.x; index < TILES * batch.count; index += gridDim.x) {
    const u32 skew = SKEWED ? u64(Tile(index, start).image(x, batch)) % 16 : 0;
    Sum sums[ROW_TILES][SUMS] = {};
    [[maybe_unused]] Sum partial[SUMS] = {};
    if constexpr (RUN == 1) pin(sums);
#pragma unroll 1
    for (u32 stage = 0; stage < RUN; ++stage, ++turn) {
      const u32 slot = turn % STAGES;
      barrier_wait(shared.full + slot, turn / STAGES % 2);
#pragma unroll
      for (int h = 0; h < ROW_TILES; ++h) {
        if constexpr (!PARTIAL) {
          multiply<false>(sums[h], shared, slot, own_row(h), skew);
        } else {
          multiply<true>(partial, shared, slot, own_row(h), skew);
          wgmma_wait<0>();
          pin(partial);
#pragma unroll
          for (int i = 0; i < SUMS; ++i) sums[h][i] += partial[i];
          pin(sums[h]);
        }
      }
      if constexpr (!PARTIAL) wgmma_wait<0>(), pin(sums);
      barrier_arrive(shared.empty + slot);
    }
    store(out, Tile(index, start), sums, shared);
  }
}

DEVICE void produce(Shared& shared, const Element* x, const u8* weights, const u32* start, const Batch& batch) {
  constexpr int LAG = STAGES > 2 ? STAGES / 2 : 0;  // Raw weights are expanded this many turns after their copies.
  const u32 thread = threadIdx.x - CONSUMERS;
  auto finish_raw = [&](u32 turn) {
    copy_commit();
    copy_wait<LAG>();
    if (int(turn) < LAG) return;
    sync_threads<PRODUCERS>(1);
    expand_weights<PRODUCERS>(shared, (turn - LAG) % STAGES, thread);
    fence_async_proxy();
    barrier_arrive(shared.full + (turn - LAG) % STAGES);
  };

  u32 turn = 0;
  for (u32 index = blockIdx.x; index < TILES * batch.count; index += gridDim.x) {
    const Tile tile(index, start);
    if constexpr (CONVOLUTION) {
      sync_threads<PRODUCERS>(1);
      locate_windows<PRODUCERS>(shared, tile, thread);
      sync_threads<PRODUCERS>(1);
    }
    const Element* image = tile.image(x, batch);
    const u8* own_weights = tile.weights(weights, batch);
#pragma unroll 1
    for (u32 stage = 0; stage < RUN; ++stage, ++turn) {
      const u32 slot = turn % STAGES;
      barrier_wait(shared.empty + slot, turn / STAGES % 2 ^ 1);
      if constexpr (RAW_WEIGHTS) {
        gather_weights<PRODUCERS>(shared, slot, own_weights, tile, stage, thread);
      } else if (thread == 0) {
        const u8* terms = own_weights + u64(stage) * WEIGHT_BYTES;
        barrier_expect(shared.full + slot, WEIGHT_BYTES);
        load_bulk(shared_address(shared.stages[slot].weights), shared.full + slot, terms, WEIGHT_BYTES);
      }
      gather<PRODUCERS>(shared, slot, image, tile, stage, thread);
      if constexpr (RAW_WEIGHTS) finish_raw(turn);
      else barrier_arrive_after_copies(shared.full + slot);
    }
  }
  if constexpr (RAW_WEIGHTS)
#pragma unroll 1
    for (int i = 0; i < LAG; ++i) finish_raw(turn++);
  copy_commit();
  copy_wait<0>();
}

extern "C" __global__ __launch_bounds__(CONSUMERS + PRODUCERS, 1) void kernel(
    const Element* x, const u8* weights, const u32* factors, const u32* start, const Sum*, Sum* out,
    const __grid_constant__ Batch batch) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x < STAGES) {
    barrier_init(shared.full + threadIdx.x, PRODUCERS + !RAW_WEIGHTS);
    barrier_init(shared.empty + threadIdx.x, CONSUMERS);
    fence_async_proxy();
  }
  load_factors<CONSUMERS + PRODUCERS>(shared, factors, threadIdx.x);
  __syncthreads();

  constexpr int ALL_SUMS = (ROW_TILES + !IS_TABLE) * SUMS, REGISTERS = ALL_SUMS > 128 ? 232 : 208;
  constexpr bool CROWDED = ALL_SUMS >= 128;
  if (warp_index() >= CONSUMERS / 32) {
    if constexpr (CROWDED) release_registers<3 * 168 - 2 * REGISTERS>();
    produce(shared, x, weights, start, batch);
  } else {
    if constexpr (CROWDED) claim_registers<REGISTERS>();
    consume(shared, x, start, out, batch);
  }
}
