// Approximate matmuls and convolutions as sums of exact products, on Hopper. approx_terms.cuh has the layouts.
//
// One warp group gathers x and fetches the weights' terms, running ahead across tiles. Two others make x's terms in
// registers and multiply, each filling the tensor cores while the other prepares or adds. Tensor cores round their
// running sum toward zero, so a float sum stays in them for one stage only, and is then added in ordinary float32.
#include "approx_terms.cuh"
#include "hopper.cuh"

constexpr int CONSUMERS = 256, PRODUCERS = 128;

// Adds a stage's products to `sums`, or with FRESH puts them there. They may still be under way on return.
template <bool FRESH>
DEVICE void multiply(Sum (&sums)[SUMS], const Shared& shared, u32 slot, u32 row, u32 skew) {
  const u64 weights = plain_descriptor(shared_address(shared.stages[slot].weights), 128, 256);
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    Elements elements(shared.stages[slot], step, row, skew);
#pragma unroll
    for (int p = 0; p < PRODUCTS; ++p) {
      // Reading x again keeps the compiler from making all of a long sum's terms ahead, for which it lacks registers.
      if (!IS_TABLE && PRODUCTS > 6 && p && p % 5 == 0) elements = {shared.stages[slot], step, row, skew};
      u32 a[4];
      elements.term(a, p, shared);
      wgmma_fence();
      product(sums, a, weights + (step * PRODUCTS + p) * PRODUCT_BYTES / 16, !FRESH || step || p);
      wgmma_commit();
      wgmma_wait<PENDING>();  // It frees the registers of earlier terms.
    }
  }
}

extern "C" __global__ __launch_bounds__(CONSUMERS + PRODUCERS, 1) void kernel(
    const Element* x, const u8* weights, const u32* factors, Sum* out, const __grid_constant__ Batch batch) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x < STAGES) {
    barrier_init(shared.full + threadIdx.x, PRODUCERS + 1);
    barrier_init(shared.empty + threadIdx.x, CONSUMERS / 32);
    fence_async_proxy();
  }
  __syncthreads();

  u32 turn = 0;
  if (warp_index() >= CONSUMERS / 32) {
    release_registers<40>();
    const u32 thread = threadIdx.x - CONSUMERS;
    for (u32 index = blockIdx.x; index < TILES * batch.count; index += gridDim.x) {
      const Tile tile(index);
      if constexpr (CONVOLUTION) {
        sync_threads<PRODUCERS>(1);
        locate_windows<PRODUCERS>(shared, tile, thread);
        sync_threads<PRODUCERS>(1);
      }
      const Element* image = tile.image(x, batch);
      const u8* terms = tile.weights(weights, batch);
#pragma unroll 1
      for (u32 stage = 0; stage < RUN; ++stage, ++turn, terms += WEIGHT_BYTES) {
        const u32 slot = turn % STAGES;
        barrier_wait(shared.empty + slot, turn / STAGES % 2 ^ 1);
        if (thread == 0) {
          barrier_expect(shared.full + slot, WEIGHT_BYTES);
          load_bulk(shared_address(shared.stages[slot].weights), shared.full + slot, terms, WEIGHT_BYTES);
        }
        gather<PRODUCERS>(shared, slot, image, tile, stage, thread);
        barrier_arrive_after_copies(shared.full + slot);
      }
    }
    copy_commit();
    copy_wait<0>();
  } else {
    claim_registers<232>();
    load_factors<CONSUMERS>(shared, factors, threadIdx.x);
    if constexpr (IS_TABLE) sync_threads<CONSUMERS>(2);
    for (u32 index = blockIdx.x; index < TILES * batch.count; index += gridDim.x) {
      const u32 skew = SKEWED ? u64(Tile(index).image(x, batch)) % 16 : 0;
      Sum sums[ROW_TILES][SUMS] = {};
#pragma unroll 1
      for (u32 stage = 0; stage < RUN; ++stage, ++turn) {
        const u32 slot = turn % STAGES;
        barrier_wait(shared.full + slot, turn / STAGES % 2);
#pragma unroll
        for (int h = 0; h < ROW_TILES; ++h) {
          if constexpr (IS_TABLE) {
            multiply<false>(sums[h], shared, slot, own_row(h), skew);
          } else {
            Sum partial[SUMS];
            multiply<true>(partial, shared, slot, own_row(h), skew);
            wgmma_wait<0>();
            pin(partial);
#pragma unroll
            for (int i = 0; i < SUMS; ++i) sums[h][i] += partial[i];
            pin(sums[h]);
          }
        }
        if constexpr (IS_TABLE) wgmma_wait<0>(), pin(sums);
        __syncwarp();
        if (threadIdx.x % 32 == 0) barrier_arrive(shared.empty + slot);
      }
      store(out, Tile(index), sums);
    }
  }
}
