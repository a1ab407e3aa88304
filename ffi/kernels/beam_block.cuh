// A block's share of an int8 beamformer call: BLOCK_BEAMS beams, and ROUNDS tiles of samples for each of its WARPS.
#pragma once
#include "beam_rows.cuh"

constexpr int THREADS = 32 * WARPS, BLOCK_BEAMS = PASSES * WIDTH;
constexpr u32 BEAM_BLOCKS = ceil_div(BEAMS, BLOCK_BEAMS), TILES = ceil_div(SEGMENTS, TILE_SEGMENTS);
constexpr u32 IMAGINARY = 0xFF00FF00, IMAGINARY_ONES = 0x01000100;  // In a word of two (re, im) pairs.

DEVICE u32 swap_parts(u32 pairs) { return __byte_perm(pairs, 0, 0x2301); }

struct Block {
  // Blocks that read the same samples are neighbours, so all but one of them find those in the cache.
  const u32 first_beam = blockIdx.x % BEAM_BLOCKS * BLOCK_BEAMS, split = blockIdx.x / BEAM_BLOCKS % SPLITS;
  const u32 section = blockIdx.x / (BEAM_BLOCKS * SPLITS), warp = warp_index();  // Counted over all items.
  const u32 item = section / SECTIONS, first_byte = section % SECTIONS * ROW_BYTES;

  // Warps that multiply or stream weights together run as many rounds as the first of them.
  DEVICE Rows rows(const char* voltages, const Batch& batch, char* rings) const {
    const u32 tile = split * ROUNDS * WARPS + warp, leader = tile - warp % (STREAMED ? WARPS : WGMMA ? 4 : 1);
    const u32 rounds = min((TILES + WARPS - 1 - leader) / WARPS, u32(ROUNDS));
    voltages += batch.item(0, item) * (u64(SAMPLES) * SAMPLE_BYTES) + first_byte;
    return {voltages, rings + warp * RING_BYTES, tile, rounds};
  }
};

// Where a thread's beams go. Its n-th is beam 8 (n / 2) + 2 (lane % 4) + n % 2 of the block.
struct Targets {
  float* first;
  int beams_left;

  DEVICE Targets(const Block& block, float* result) {
    const u32 quarter = threadIdx.x % 4, own_beam = block.first_beam + 2 * quarter;
    first = result + (u64(block.section) * BEAMS + own_beam) * SEGMENTS * RESULT_FLOATS;
    // The shuffle hides which beams are padding. If the assembler drops part of a product's sums, it serialises wgmma.
    beams_left = BEAMS % BLOCK_BEAMS ? __shfl_sync(~0u, BEAMS - own_beam, quarter) : BLOCK_BEAMS;
  }
};

// A thread's results for one tile. `half` chooses between its two rows.
class TileResults {
 public:
  DEVICE TileResults(const Targets& targets, u32 tile) : targets(targets), first_segment(tile * TILE_SEGMENTS) {}

  // Takes one sample of a beam's JOINT pols, those of `group`.
  DEVICE void add(int n, int half, u32 group, const float2 (&beam)[JOINT]) {
    if constexpr (DETECTOR != VOLTAGE) {
      detected[n][half % HALVES].add(beam);
      pin(detected[n][half % HALVES].sum);
    } else if (exists(n, half)) {
      if constexpr (JOINT == 2) __stcs((float4*)target(n, half), {beam[0].x, beam[0].y, beam[1].x, beam[1].y});
      else __stcs((float2*)target(n, half) + group, beam[0]);
    }
  }

  DEVICE void store() {
    if constexpr (DETECTOR != VOLTAGE) {
#pragma unroll
      for (int n = 0; n < BLOCK_BEAMS / 4; ++n) {
        if constexpr (LANES > 1) {
          detected[n][0].template add_lanes<4, 2 * LANES>();
          if (row(0) % LANES == 0 && exists(n, 0)) detected[n][0].store(target(n, 0));
        } else if constexpr (PAIRED) {
          if (exists(n, 0)) *(float2*)target(n, 0) = {detected[n][0].result(0), detected[n][HALVES - 1].result(0)};
        } else {
#pragma unroll
          for (int half = 0; half < HALVES; ++half)
            if (exists(n, half)) detected[n][half].store(target(n, half));
        }
      }
    }
  }

 private:
  static constexpr int HALVES = LANES > 1 ? 1 : 2;
  const Targets targets;
  const u32 first_segment;
  Detected detected[BLOCK_BEAMS / 4][HALVES];

  static DEVICE u32 row(int half) { return tile_row(threadIdx.x % 32 / 4, half); }
  DEVICE u32 segment(int half) const { return first_segment + row(half) / LANES; }
  DEVICE bool exists(int n, int half) const { return segment(half) < SEGMENTS && n / 2 * 8 + n % 2 < targets.beams_left; }
  DEVICE float* target(int n, int half) const {
    return targets.first + u64(segment(half)) * RESULT_FLOATS + u64(n / 2 * 8 + n % 2) * SEGMENTS * RESULT_FLOATS;
  }
};
