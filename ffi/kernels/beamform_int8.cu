// Beams of int8 voltages (sample, pol, antenna, 2) and int8 weights (beam, pol, antenna, 2) on tensor cores, exact in
// int32, with any detector of detect.cuh. WGMMA chooses between wgmma and mma.sync, whose fragments are alike.
//
// A block keeps the weights of PASSES times WIDTH beams in shared memory (beam_weights.cuh). Each of its WARPS streams
// ROUNDS tiles of its own samples through registers (beam_rows.cuh), and multiplies them by all of those weights, WIDTH
// beams and JOINT pols a pass. A tile's rows are windows, so summing over time is element-wise and beam voltages never
// leave the registers. Converting and squaring them costs two instructions each, as long as the product itself takes at
// 32 antennas. So the loop holds little else, DEPTH passes are under way while one is detected, and warps do not wait
// for each other, so that one fills another's gaps.
#include "beam_weights.cuh"

static_assert(CHUNKS == 1 || DEPTH == PASSES, "sums over several chunks stay in registers");
static_assert(WGMMA || PASSES == 1);

// One pass. Element 8 i + 4 part + 2 half + j is of beam 8 i + 2 (lane % 4) + j and row g + 8 half.
using Sums = int[JOINT][WIDTH];

// Starts a pass on wgmma. It is a template so that it may name a product that only Hopper has.
template <class Product>
DEVICE void multiply_wgmma(Product (&y)[JOINT], const Fragments& x, u32 weights, int pass, bool accumulate) {
  const u64 form = plain_descriptor(0, 128, OCTET_BYTES);
  u32 start = u32(form) + weights / 16;
  pin(start);
  pin(y);
  wgmma_fence();
#pragma unroll
  for (int pol = 0; pol < JOINT; ++pol)
#pragma unroll
    for (int k = 0; k < SLICES; ++k) {
      const u32 offset = weight_offset(pass * WIDTH, pol % WEIGHT_POLS * POL_PIECES + 2 * k);
      wgmma_s8(y[pol], x[pol % LOADED][k], advanced(form >> 32 << 32 | start, offset), accumulate || k);
    }
  wgmma_commit();
}

// Adds a pass on mma.sync, the sum of xi included.
DEVICE void multiply_mma(Sums& y, const Fragments& x, u32 weights) {
  const u32 lane = threadIdx.x % 32, own = weights + weight_offset(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
  for (int pol = 0; pol < JOINT; ++pol) {
    int imaginary[4] = {};
#pragma unroll
    for (int k = 0; k < SLICES; ++k) mma_s8(imaginary, x[pol % LOADED][k], IMAGINARY_ONES, IMAGINARY_ONES);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) y[pol][i] += i % 8 < 4 ? imaginary[i % 4] : 0;
#pragma unroll
    for (int k = 0; k < SLICES; ++k) {
      const auto& a = x[pol % LOADED][k];
      const u32 swapped[4] = {swap_parts(a[0]), swap_parts(a[1]), swap_parts(a[2]), swap_parts(a[3])};
#pragma unroll
      for (int beam = 0; beam < WIDTH; beam += 16) {
        u32 w[4];
        load_matrices(w, own + weight_offset(beam, pol % WEIGHT_POLS * POL_PIECES + 2 * k));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const u32 flip = i % 2 ? 0 : IMAGINARY;
          mma_s8((int(&)[4])y[pol][beam + 4 * i], i % 2 ? swapped : a, w[i / 2 * 2] ^ flip, w[i / 2 * 2 + 1] ^ flip);
        }
      }
    }
  }
}

template <class Product>
DEVICE void multiply(Product (&y)[JOINT], const Fragments& x, u32 weights, int pass, bool accumulate) {
  if constexpr (WGMMA) multiply_wgmma(y, x, weights, pass, accumulate);
  else multiply_mma(y, x, weights);
}

// Waits until at most PENDING passes are unfinished, `y` not among them.
template <int PENDING, class Array>
DEVICE void finish(Array& y) {
  if constexpr (WGMMA) {
    wgmma_wait<PENDING>();
    pin(y);
  }
}

// Adds the imaginary parts of the thread's two rows, over the four threads that share them.
DEVICE void add_imaginary(int (&sums)[LOADED][2], const Fragments& x) {
#pragma unroll
  for (int i = 0; i < 2 * LOADED; ++i) {
    int sum = 0;
#pragma unroll
    for (int j = 0; j < 2 * SLICES; ++j)
      sum = __dp4a(int(x[i / 2][j / 2][j % 2 * 2 + i % 2]), int(IMAGINARY_ONES), sum);
    sum += __shfl_xor_sync(~0u, sum, 1);
    sums[i / 2][i % 2] += sum + __shfl_xor_sync(~0u, sum, 2);
  }
}

DEVICE void form_beams(const Rows& rows, Weights& weights, bool complemented, const Targets& targets) {
  u32 turn = 0;
#pragma unroll 1
  for (u32 round = 0; round < rows.rounds; ++round) {
    TileResults results(targets, rows.tile + round * WARPS);
#pragma unroll 1
    for (u32 step = 0; step < STEPS * GROUPS; ++step) {
      const u32 group = step % GROUPS;
      Fragments x;
      Sums y[DEPTH] = {};
      int imaginary[LOADED][2] = {};
#pragma unroll 1
      for (u32 chunk = 0; chunk < CHUNKS; ++chunk, ++turn) {
        rows.read(x, turn);
        if (STREAMED) __syncthreads();
#pragma unroll
        for (int pass = 0; pass < DEPTH; ++pass)
          multiply(y[pass], x, weights.address(turn, group, chunk), pass, chunk > 0);
        if (STREAMED) weights.advance(turn);
        rows.refill(turn);
        if (STAGGERED && turn == TURNS / 2 && rows.tile % WARPS < 4) arrive_threads<THREADS>(1);
        if (complemented) add_imaginary(imaginary, x);
        if (CHUNKS > 1) finish<0>(y);
      }

#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        Sums& sums = y[pass % DEPTH];
        if (DEPTH > 1 && pass + 1 < PASSES) finish<1>(sums);
        else finish<0>(sums);
        if (complemented) {
#pragma unroll
          for (int i = 0; i < JOINT * WIDTH; ++i)
            if (i % 8 < 4) sums[i / WIDTH][i % WIDTH] += imaginary[i / WIDTH % LOADED][i / 2 % 2];
          pin(sums);
        }
#pragma unroll
        for (int i = 0; i < WIDTH / 2; ++i) {
          const int real = i / 4 * 8 + i % 4;
          float2 beam[JOINT];
#pragma unroll
          for (int pol = 0; pol < JOINT; ++pol) beam[pol] = {float(sums[pol][real]), float(sums[pol][real + 4])};
          results.add(pass * WIDTH / 4 + i / 4 * 2 + i % 2, i / 2 % 2, group, beam);
        }
        if (pass + 1 < PASSES) finish_arithmetic();
        if (pass + DEPTH < PASSES) multiply(sums, x, weights.address(0, group, 0), pass + DEPTH, false);
      }
    }
    results.store();
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void kernel(
    const char* voltages, const char* weights, float* result, const __grid_constant__ Batch batch) {
  extern __shared__ __align__(128) char memory[];
  // The shuffle keeps this address in a register. Otherwise each turn waits for it to be worked out again.
  char* shared = (char*)__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(memory), 0));
  const Block block;
  const Rows rows = block.rows(voltages, batch, shared + WEIGHT_BYTES);
  rows.start();
  weights += (batch.item(1, block.item) * BEAMS + block.first_beam) * WEIGHT_POLS * ROW_STRIDE + block.first_byte;
  Weights staged{weights, BEAMS - block.first_beam, shared};
  const bool complemented = staged.start();
  // Half of the warps start half a tile late, so that they multiply while the others store their results.
  if (STAGGERED && block.warp >= 4) sync_threads<THREADS>(1);
  form_beams(rows, staged, complemented, Targets(block, result));
}
