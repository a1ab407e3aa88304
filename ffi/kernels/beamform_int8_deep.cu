// beamform_int8.cu's results on wgmma, for so many antennas that few beams' weights would fit in shared memory.
//
// The copy engine streams the weights (beam, pol, antenna, 2) as they are, 64 antennas of WIDTH beams at a time, through
// a ring of RING buffers. The samples take two forms in registers: (xi, xr) gives Im y, and (xr, ~xi) gives Re y short
// by the beam's sum of wi, since ~xi = -xi - 1. Those sums (pol, beam) are the third operand, padded to whole blocks.
// Each form's product runs while the other's operand is made.
#include "beam_block.cuh"
#include "hopper.cuh"

constexpr int HELD_POLS = WEIGHT_POLS > 1 ? JOINT : 1, POL_BYTES = WIDTH * CHUNK_BYTES;
constexpr int BUFFER_BYTES = HELD_POLS * POL_BYTES;
static_assert(CHUNK_BYTES == 128 && PASSES == 1);

using Sums = int[JOINT][WIDTH / 2];  // Element 4 i + 2 half + j is of the thread's beam 2 i + j and its row `half`.

struct WeightRing {
  const TensorMap& map;
  u32 start, first_beam, item, turns;
  u64 *full, *empty;

  DEVICE u32 buffer(u32 turn) const { return start + turn % RING * BUFFER_BYTES; }
  DEVICE void wait(u32 turn) const { barrier_wait(full + turn % RING, turn / RING & 1); }
  DEVICE void release(u32 turn) const {
    if (threadIdx.x % 32 == 0) barrier_arrive(empty + turn % RING);
  }

  DEVICE void fetch(u32 turn) const {
    if (threadIdx.x != 0 || turn >= turns) return;
    barrier_wait(empty + turn % RING, (turn / RING & 1) ^ 1);
    barrier_expect(full + turn % RING, BUFFER_BYTES);
#pragma unroll
    for (int pol = 0; pol < HELD_POLS; ++pol)
      load_box(buffer(turn) + pol * POL_BYTES, full + turn % RING, map, turn % CHUNKS * CHUNK_BYTES,
               (turn / CHUNKS % GROUPS * JOINT + pol) % WEIGHT_POLS, first_beam, item);
  }
};

DEVICE void multiply(Sums& y, Fragments& x, u32 weights) {
  pin(x);
  wgmma_fence();
#pragma unroll
  for (int pol = 0; pol < JOINT; ++pol)
#pragma unroll
    for (int k = 0; k < SLICES; ++k)
      wgmma_s8(y[pol], x[pol % LOADED][k], advanced(descriptor(weights), pol % HELD_POLS * POL_BYTES + 32 * k));
  wgmma_commit();
}

DEVICE void transform(Fragments& to, const Fragments& from, auto&& change) {
#pragma unroll
  for (int i = 0; i < LOADED * 16; ++i) to[i / 16][i / 4 % 4][i % 4] = change(from[i / 16][i / 4 % 4][i % 4]);
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void kernel(
    const char* voltages, const char*, const int* weight_sums, float* result, const __grid_constant__ Batch batch,
    const __grid_constant__ TensorMap map) {
  extern __shared__ char memory[];
  __shared__ u64 full[RING], empty[RING];
  const u32 start = __shfl_sync(~0u, (shared_address(memory) + 1023) & ~1023, 0);
  const Block block;
  const Rows rows = block.rows(voltages, batch, shared_pointer<char>(start + RING * BUFFER_BYTES));
  const WeightRing weights{map, start, block.first_beam, u32(batch.item(1, block.item)), rows.rounds * TURNS, full, empty};
  const Targets targets(block, result);
  constexpr u32 PADDED_BEAMS = BEAM_BLOCKS * WIDTH;
  weight_sums += batch.item(2, block.item) * WEIGHT_POLS * PADDED_BEAMS + block.first_beam + threadIdx.x % 4 * 2;
  if (threadIdx.x < RING) barrier_init(full + threadIdx.x, 1), barrier_init(empty + threadIdx.x, WARPS);
  fence_async_proxy();
  __syncthreads();
  rows.start();
  for (u32 turn = 0; turn < RING - 2; ++turn) weights.fetch(turn);

  u32 turn = 0;
#pragma unroll 1
  for (u32 round = 0; round < rows.rounds; ++round) {
    TileResults results(targets, rows.tile + round * WARPS);
#pragma unroll 1
    for (u32 step = 0; step < STEPS * GROUPS; ++step) {
      const u32 group = step % GROUPS;
      Sums re, im = {};
#pragma unroll
      for (int pol = 0; pol < JOINT; ++pol)
#pragma unroll
        for (int i = 0; i < WIDTH / 2; ++i)
          re[pol][i] = __ldg(weight_sums + (group * JOINT + pol) % WEIGHT_POLS * PADDED_BEAMS + i / 4 * 8 + i % 2);
      pin(re), pin(im);
#pragma unroll 1
      for (u32 chunk = 0; chunk < CHUNKS; ++chunk, ++turn) {
        Fragments x, swapped;
        wgmma_wait<1>();
        rows.read(x, turn);
        transform(x, x, [](u32 v) { return v ^ IMAGINARY; });
        weights.wait(turn);
        multiply(re, x, weights.buffer(turn));
        rows.refill(turn);
        wgmma_wait<1>();
        if (turn) weights.release(turn - 1);
        transform(swapped, x, [](u32 v) { return swap_parts(v ^ IMAGINARY); });
        multiply(im, swapped, weights.buffer(turn));
        weights.fetch(turn + RING - 2);
      }
      wgmma_wait<0>();
      pin(re), pin(im);
#pragma unroll
      for (int i = 0; i < WIDTH / 2; ++i) {
        float2 beam[JOINT];
#pragma unroll
        for (int pol = 0; pol < JOINT; ++pol) beam[pol] = {float(re[pol][i]), float(im[pol][i])};
        results.add(i / 4 * 2 + i % 2, i / 2 % 2, group, beam);
      }
    }
    results.store();
  }
}
