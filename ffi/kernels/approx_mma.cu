// Approximate matmuls and convolutions as sums of exact products, from Ampere on. approx_terms.cuh has the layouts.
//
// All eight warps copy stages ahead, make x's terms in registers and multiply. Tensor cores round their running sum
// toward zero, so a float sum stays in them for one stage only, and is then added in ordinary float32.
#include "approx_terms.cuh"

constexpr int THREADS = 256;

DEVICE void product(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) { mma_bf16(d, a, b0, b1); }
DEVICE void product(int (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) { mma_s8(d, a, b0, b1); }

// Adds a stage's products to `sums`.
DEVICE void multiply(Sum (&sums)[ROW_TILES][SUMS], const Shared& shared, u32 slot, u32 skew) {
  const u32 weights = shared_address(shared.stages[slot].weights) + threadIdx.x % 32 * 16;
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step) {
    auto read = [&](int h) { return Elements(shared.stages[slot], step, own_row(h), skew); };
    Elements elements[] = {read(0), read(ROW_TILES - 1)};
#pragma unroll
    for (int p = 0; p < PRODUCTS; ++p) {
      if (reads_again(p)) __syncwarp(), elements[0] = read(0), elements[1] = read(ROW_TILES - 1);
      u32 a[ROW_TILES][4];
#pragma unroll
      for (int h = 0; h < ROW_TILES; ++h) elements[h].term(a[h], p, shared);
#pragma unroll
      for (int c = 0; c < TILE_COLUMNS / 16; ++c) {
        u32 b[4];
        load_matrices(b, weights + (step * PRODUCTS + p) * PRODUCT_BYTES + 512 * c);
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; ++i)
          product(reinterpret_cast<Sum(&)[4]>(sums[i / 2][8 * c + i % 2 * 4]), a[i / 2],
                  b[i % 2 * 2], b[i % 2 * 2 + 1]);
      }
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void kernel(
    const Element* x, const u8* weights, const u32* factors, const u32* start, const Sum*, Sum* out,
    const __grid_constant__ Batch batch) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const Tile tile(blockIdx.x, start);
  const Element* image = tile.image(x, batch);
  const u8* own_weights = tile.weights(weights, batch);
  const u32 skew = u64(image) % 16;
  if constexpr (CONVOLUTION) {
    locate_windows<THREADS>(shared, tile, threadIdx.x);
    __syncthreads();
  }

  auto fetch = [&](u32 stage) {
    if (stage < RUN) {
      const u32 slot = stage % STAGES;
      gather<THREADS>(shared, slot, image, tile, stage, threadIdx.x);
      if constexpr (RAW_WEIGHTS) {
        gather_weights<THREADS>(shared, slot, own_weights, tile, stage, threadIdx.x);
      } else {
        const u8* terms = own_weights + u64(stage) * WEIGHT_BYTES;
#pragma unroll 4
        for (u32 byte = 16 * threadIdx.x; byte < WEIGHT_BYTES; byte += 16 * THREADS)
          copy_async<16>(shared_address(shared.stages[slot].weights) + byte, terms + byte);
      }
    }
    copy_commit();
  };
#pragma unroll 1
  for (u32 stage = 0; stage < STAGES - 1; ++stage) fetch(stage);
  load_factors<THREADS>(shared, factors, threadIdx.x);

  Sum sums[ROW_TILES][SUMS] = {};
#pragma unroll 1
  for (u32 stage = 0; stage < RUN; ++stage) {
    copy_wait<STAGES - 2>();
    __syncthreads();
    fetch(stage + STAGES - 1);
    if constexpr (RAW_WEIGHTS) {
      expand_weights<THREADS>(shared, stage % STAGES, threadIdx.x);
      __syncthreads();
    }
    if constexpr (IS_TABLE) {
      multiply(sums, shared, stage % STAGES, skew);
    } else {
      Sum partial[ROW_TILES][SUMS] = {};
      multiply(partial, shared, stage % STAGES, skew);
#pragma unroll
      for (int i = 0; i < ROW_TILES * SUMS; ++i) sums[i / SUMS][i % SUMS] += partial[i / SUMS][i % SUMS];
    }
  }
  store(out, tile, sums, shared);
}
