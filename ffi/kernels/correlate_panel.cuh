// Turns voltages (time, input) into the panels (input, 64 samples) that tensor cores want, at any alignment.
//
// Eight samples of all inputs are a "line" of INPUTS aligned 16-byte chunks, whatever INPUTS is. A chunk at the same
// place in eight lines is an 8 x 8 matrix of (re, im) pairs, and `ldmatrix.trans` makes each of its rows eight samples
// of one input. A chunk that straddles samples only changes where those rows are stored. Samples end up shuffled
// within a panel, alike for every input, which a sum over time does not notice.
//
// A warp copies "bricks" of 8 chunks x 8 lines, and transposes the same bricks, so the copies need no block barrier.
#pragma once
#include "correlate.cuh"
#include "mma.cuh"

constexpr int PANEL_SAMPLES = 64, LINE_BYTES = 16 * INPUTS, BRICK_BYTES = 1024;
// A lone tile takes whole lines. Otherwise a tile takes STRIDE bricks from each of a line's eight samples.
constexpr int STRIDE = ceil_div(WIDTH + (INPUTS % 8 ? 7 : 0), 64), BRICKS = SIDE == 1 ? ceil_div(INPUTS, 8) : 8 * STRIDE;

// Panels start on multiples of 8 samples, so the first one may start early.
DEVICE int samples_early(const Work& work) { return SAMPLES % 8 ? work.begin % 8 : 0; }
DEVICE int count_panels(const Work& work) { return ceil_div(samples_early(work) + work.samples, PANEL_SAMPLES); }

// One of WARPS warps that together prepare the panels of the inputs from `first` on. SUMS adds up imaginary parts.
template <int WARPS, bool SUMS>
struct PanelLoader {
  static constexpr int MINE = ceil_div(BRICKS, WARPS), BATCH = WARPS == 1 ? 2 : 4;
  const char* start;
  int early, end, warp, first;
  int sums[MINE][8] = {};

  DEVICE PanelLoader(const char* voltages, const Work& work, int first, int warp)
      : early(samples_early(work)), end(early + work.samples), warp(warp), first(first) {
    start = voltages + (work.begin - early) * (2 * INPUTS);
  }

  // Starts to copy panel number `panel` to the bricks at `raw`.
  DEVICE void fetch(int panel, u32 raw) const {
    const char* lines = start + i64(panel) * (8 * LINE_BYTES);
    const int ahead = early - panel * PANEL_SAMPLES, left = end - panel * PANEL_SAMPLES;
    auto each_chunk = [&](int brick, auto&& copy) {
      const int chunk = first_chunk(brick) + lane() % 8;
      if (!is_wanted(brick, chunk)) return;
#pragma unroll
      for (int line = lane() / 8, half = 0; half < 2; ++half, line += 4)
        copy(raw + brick * BRICK_BYTES + swizzled(line, lane() % 8), line * LINE_BYTES + 16 * chunk);
    };
    if (ahead <= 0 && left >= PANEL_SAMPLES)
      return each_brick([&](int, int brick) { each_chunk(brick, [&](u32 to, int byte) { copy_async<16>(to, lines + byte); }); });

    // The first and the last panel: samples that belong to another block become zeros.
    const int low = max(ahead, 0) * (2 * INPUTS), high = min(left, PANEL_SAMPLES) * (2 * INPUTS);
#pragma unroll 1
    for (int brick = warp; brick < BRICKS; brick += WARPS)
      each_chunk(brick, [&](u32 to, int byte) {
        if (SAMPLES % 8 && INPUTS % 8 && byte < low && byte + 16 > low) {  // A copy can zero only a chunk's end.
          u16 pairs[8];
#pragma unroll
          for (int i = 0, b = byte; i < 8; ++i, b += 2) pairs[i] = b >= low && b < high ? *reinterpret_cast<const u16*>(lines + b) : 0;
#pragma unroll
          for (int i = 0; i < 8; ++i) shared_pointer<u16>(to)[i] = pairs[i];
        } else {
          const int valid = byte < low ? 0 : max(0, min(16, high - byte));
          copy_async<16>(to, valid ? lines + byte : start, valid);
        }
      });
  }

  // Transposes the bricks at `raw`, whose copies have arrived, into the swizzled panel at `panel`.
  DEVICE void transpose(u32 raw, u32 panel) {
#pragma unroll
    for (int batch = 0; batch < MINE; batch += BATCH) {
      u32 words[BATCH][2][4];
      auto source = [&](int brick, int half) { return raw + brick * BRICK_BYTES + swizzled(lane() % 8, 4 * half + lane() / 8); };
      each_brick([&](int i, int brick) {
#pragma unroll
        for (int half = 0; half < 2; ++half) load_matrices_transposed(words[i - batch][half], source(brick, half));
      }, batch, batch + BATCH);
      each_brick([&](int i, int brick) {
#pragma unroll
        for (int s = 0; s < 8; ++s) {
          const u32(&half)[4] = words[i - batch][s / 4];
          if constexpr (STMATRIX) {  // It stores every row, so those that no input needs go back where they came from.
            const Place to = place<32>(brick, 8 * s, lane());
            if (s % 4 == 0) store_matrices(to.wanted ? panel + to.offset : source(brick, s / 4), half);
          } else {
            const Place to = place<8>(brick, 8 * s, lane() / 4);
            if (to.wanted) *shared_pointer<u32>(panel + to.offset + lane() % 4 * 4) = half[s % 4];
          }
          if (SUMS) sums[i][s] = add_imaginary(half[s % 4], sums[i][s]);
        }
      }, batch, batch + BATCH);
    }
  }

  // Adds this warp's sums of imaginary parts to the tile's, in shared memory.
  DEVICE void add_sums(int* totals) const {
    each_brick([&](int i, int brick) {
#pragma unroll
      for (int s = 0; s < 8; ++s)
        if (const u32 row = first_row(brick) + 8 * s + lane() / 4; row < WIDTH) atomicAdd(totals + row, sums[i][s]);
    });
  }

 private:
  static DEVICE int lane() { return threadIdx.x % 32; }

  DEVICE void each_brick(auto&& visit, int begin = 0, int end = MINE) const {
#pragma unroll
    for (int i = begin; i < end && i < MINE; ++i)
      if ((i + 1) * WARPS <= BRICKS || i * WARPS + warp < BRICKS) visit(i, WARPS == 1 ? i : i * WARPS + warp);
  }

  // Where in a line the tile's inputs start, for the sample that `brick` holds.
  DEVICE u32 origin(u32 brick) const { return brick / STRIDE * INPUTS + first; }
  DEVICE int first_chunk(u32 brick) const { return SIDE == 1 ? 8 * brick : origin(brick) / 8 + brick % STRIDE * 8; }

  // The panel's row for the brick's first pair. It is negative before the tile's first input.
  DEVICE int first_row(u32 brick) const { return brick % STRIDE * 64 - (INPUTS % 8 ? origin(brick) % 8 : 0); }

  struct Place {
    u32 offset;
    bool wanted;
  };

  // Where in the panel the brick's pair `pair + extra` goes, for an `extra` below RANGE. The constant is kept apart,
  // so that places differ by constants wherever they can, and need no register each.
  template <int RANGE>
  DEVICE Place place(u32 brick, int pair, u32 extra) const {
    int row = first_row(brick), sample = brick / STRIDE;
    bool wanted = INPUTS % 8 == 0 || pair || row + int(extra) >= 0;
    if constexpr (SIDE == 1) {
      const u32 from = 64 * brick + pair;
      sample = INPUTS % 64 == 0 ? 64 * brick / INPUTS
               : WARPS == 1 && from / INPUTS == (from + RANGE - 1) / INPUTS ? from / INPUTS : (from + extra) / INPUTS;
      row = 64 * brick - sample * INPUTS, wanted = INPUTS % 8 == 0 || sample < 8;
    }
    return {swizzled(extra + (row & 7), sample) + ((row >> 3) + pair / 8) * 1024, wanted};
  }

  DEVICE bool is_wanted(int brick, int chunk) const {
    if (SIDE == 1) return INPUTS % 8 == 0 || chunk < INPUTS;
    return (WIDTH % 64 == 0 && INPUTS % WIDTH == 0) || 8 * chunk < origin(brick) + min(WIDTH, INPUTS - first);
  }
};

// The 16 rows from `row` on, and 16 of a panel's samples, as the first operand of a product.
DEVICE void load_rows(u32 (&a)[4], u32 panel, int row, int step) {
  load_matrices(a, ((panel + swizzled(threadIdx.x % 16, threadIdx.x % 32 / 16)) ^ 32 * step) + row * 128);
}

// The same as two second operands, of 8 columns each.
DEVICE void load_columns(u32 (&b)[4], u32 panel, int column, int step) {
  const u32 mine = swizzled(threadIdx.x % 8 + threadIdx.x % 32 / 16 * 8, threadIdx.x / 8 % 2);
  load_matrices(b, ((panel + mine) ^ 32 * step) + column * 128);
}

// The same as load_rows, from the bricks of one of several aligned tiles.
DEVICE void load_raw_rows(u32 (&a)[4], u32 raw, int row, int step) {
  const u32 lane = threadIdx.x % 32, brick = lane / 16 * STRIDE + row / 64;
  load_matrices_transposed(a, raw + (brick + 2 * step * STRIDE) * BRICK_BYTES + swizzled(lane % 8, row / 8 % 8 + lane / 8 % 2));
}
