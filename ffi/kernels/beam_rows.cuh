// Streams int8 voltages (sample, pol, antenna, 2) into tensor-core fragments, for one warp and with no block barrier.
//
// A tile is 16 rows. LANES neighbouring rows share a segment, which is a window or, if PARTS > 1, a part of one, and
// take its samples in turn. One turn brings the next sample of every row: LOADED pols of one chunk of antennas, which
// is SLICES times 32 bytes. Turns pass through a ring of STAGES buffers that is private to the warp. Rows of any
// alignment are copied as the aligned 16-byte pieces that hold them, and shifted when they are read.
#pragma once
#include "detect.cuh"
#include "mma.cuh"

constexpr int ROW_BYTES = 2 * ANTENNAS, ROW_STRIDE = SECTIONS * ROW_BYTES, SAMPLE_BYTES = VOLTAGE_POLS * ROW_STRIDE;
constexpr int CHUNK_BYTES = 32 * SLICES;
constexpr bool ALIGNED = ROW_BYTES % 16 == 0;
constexpr int LOADED = VOLTAGE_POLS > 1 ? JOINT : 1, GROUPS = POLS / JOINT, TURNS = STEPS * GROUPS * CHUNKS;
constexpr int PITCH = CHUNK_BYTES + 16, STAGE_BYTES = LOADED * 16 * PITCH, RING_BYTES = STAGES * STAGE_BYTES;
constexpr int MOST_SHIFT = ALIGNED ? 0 : 16 - (ROW_BYTES & -ROW_BYTES);  // Of a row's start within its first piece.
constexpr u32 PIECES = ceil_div((CHUNKS > 1 ? CHUNK_BYTES : ROW_BYTES) + MOST_SHIFT, 16);
constexpr u32 SEGMENTS = WINDOWS * PARTS, TILE_SEGMENTS = 16 / LANES;

// A thread holds fragment rows g and g + 8. They are neighbours in the tile where they then share a sum or a store.
constexpr bool PAIRED = LANES > 1 || (DETECTOR == POWER && WINDOWS % 2 == 0);
DEVICE constexpr u32 tile_row(u32 g, u32 half) { return PAIRED ? 2 * g + half : g + 8 * half; }
DEVICE constexpr u32 fragment_row(u32 row) { return PAIRED ? row / 2 + row % 2 * 8 : row; }
DEVICE constexpr u32 row_sample(u32 row) { return row / LANES * (LANES < 16 ? INTEGRATE : 0) + row % LANES; }

using Fragments = u32[LOADED][SLICES][4];

// The warp's tiles are `tile`, `tile + WARPS` and so on, `rounds` of them.
struct Rows {
  const char* voltages;
  char* ring;
  u32 tile, rounds;

  struct Place {
    const char* first;  // The turn's first byte of row 0.
    int samples;        // How many from there on may be read.
    int step_sample, bytes;
  };

  DEVICE Place place(u32 turn) const {
    const u32 index = tile + turn / TURNS * WARPS, chunk = turn % CHUNKS;
    const u32 step_sample = turn % TURNS / (GROUPS * CHUNKS) * LANES;
    const u32 pol = VOLTAGE_POLS > 1 ? turn / CHUNKS % GROUPS * JOINT : 0;
    const u32 window = index / PARTS * TILE_SEGMENTS;
    const u32 sample = window * INTEGRATE + index % PARTS * (STEPS * LANES) + step_sample;
    const u32 end = PARTS > 1 ? min(window + 1, u32(WINDOWS)) * INTEGRATE : SAMPLES;
    return {voltages + u64(sample) * SAMPLE_BYTES + (pol * ROW_STRIDE + chunk * CHUNK_BYTES),
            int(end - sample), int(step_sample), ROW_BYTES - int(chunk) * CHUNK_BYTES};
  }

  // Whether a row's sample of this step still belongs to its window.
  static DEVICE bool in_window(const Place& at, u32 row) {
    return INTEGRATE % LANES == 0 || at.step_sample + row % LANES < INTEGRATE;
  }

  // Copies COUNT pieces of every row, from piece FIRST on. It may read a little past a row, which weights of 0 cancel.
  template <u32 FIRST, u32 COUNT>
  static DEVICE void copy_inside(u32 stage, const Place& at) {
    constexpr u32 COPIERS = COUNT <= 2 ? 2 : COUNT <= 4 ? 4 : 8;  // Lanes to a row.
    const u32 lane = threadIdx.x % 32, own = lane / COPIERS, piece = FIRST + lane % COPIERS;
    const char* first = at.first + (row_sample(own) * SAMPLE_BYTES + 16 * piece);
#pragma unroll
    for (u32 row = 0; row < 16; row += 32 / COPIERS)  // It has no bit in common with `own`, so their offsets add.
#pragma unroll
      for (u32 pol = 0; pol < LOADED; ++pol) {
        const char* from = first + (row_sample(row) * SAMPLE_BYTES + pol * ROW_STRIDE);
        const u32 to = stage + fragment_row(own) * PITCH + 16 * piece + (16 * pol + fragment_row(row)) * PITCH;
        const int bytes = in_window(at, own + row) ? 16 : 0;
        if (!ALIGNED) from = (const char*)(u64(from) & ~15ull);
        copy_async_if<PREFETCHING>(lane % COPIERS < COUNT, to, from, bytes);
      }
  }

  // Copies a turn that comes near the end of what may be read. The rest arrives as zeros.
  static DEVICE void copy_at_end(u32 stage, const Place& at) {
#pragma unroll 1
    for (u32 done = 0; done < 16 * LOADED * PIECES; done += 32) {
      const u32 i = done + threadIdx.x % 32;
      const u32 piece = i % PIECES, pol = i / PIECES % LOADED, row = i / (PIECES * LOADED);
      const char* from = at.first + (row_sample(row) * SAMPLE_BYTES + pol * ROW_STRIDE);
      const int offset = 16 * piece - u64(from) % 16;
      const bool exists = int(row_sample(row)) < at.samples && in_window(at, row);
      copy_async_if<false>(row < 16, stage + (16 * pol + fragment_row(row)) * PITCH + 16 * piece, from + offset,
                           exists ? min(max(at.bytes - offset, 0), 16) : 0);
    }
  }

  DEVICE void fetch(u32 turn) const {
    constexpr u32 MOST = PIECES >= 8 ? 8 : PIECES >= 4 && PIECES <= 6 ? 4 : PIECES;
    constexpr bool EXACT = ALIGNED && ROW_BYTES == 16 * PIECES * CHUNKS;
    constexpr int OVERRUN = EXACT ? 0 : ceil_div(16 * PIECES + 32 * CHUNKS, SAMPLE_BYTES);  // In samples, at most.
    const u32 stage = shared_address(ring) + turn % STAGES * STAGE_BYTES;
    const Place at = place(turn);
    if (turn < rounds * TURNS) {
      if (at.samples > int(row_sample(15)) + OVERRUN) {
        copy_inside<0, MOST>(stage, at);
        if constexpr (PIECES > MOST) copy_inside<MOST, PIECES - MOST>(stage, at);
      } else {
        copy_at_end(stage, at);
      }
    }
    copy_commit();
  }

  DEVICE void start() const {
#pragma unroll 1
    for (u32 turn = 0; turn < STAGES; ++turn) fetch(turn);
  }

  DEVICE void read(Fragments& x, u32 turn) const {
    const u32 lane = threadIdx.x % 32;
    const char* stage = ring + turn % STAGES * STAGE_BYTES;
    copy_wait<STAGES - 1>();
    __syncwarp();
#pragma unroll
    for (int pol = 0; pol < LOADED; ++pol) {
      if constexpr (ALIGNED) {
#pragma unroll
        for (int k = 0; k < SLICES; ++k)
          load_matrices(x[pol][k], shared_address(stage) + (16 * pol + lane % 16) * PITCH + 32 * k + lane / 16 * 16);
      } else {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const u32 offset = row_sample(tile_row(lane / 4, half)) * SAMPLE_BYTES + pol * ROW_STRIDE;
          const u32 shift = u64(place(turn).first) + offset;
          const u32* words = (const u32*)(stage + (16 * pol + 8 * half + lane / 4) * PITCH + (shift & 12)) + lane % 4;
#pragma unroll
          for (int piece = 0; piece < 2 * SLICES; ++piece) {
            const u32 low = words[4 * piece];
            x[pol][piece / 2][piece % 2 * 2 + half] =
                ANTENNAS % 2 ? __funnelshift_r(low, words[4 * piece + 1], 8 * shift) : low;
          }
        }
      }
    }
    pin(x);
    __syncwarp();
  }

  // Refills the buffer that `turn` has been read from.
  DEVICE void refill(u32 turn) const { fetch(turn + STAGES); }
};
