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
  static constexpr int MINE = ceil_div(BRICKS, WARPS);
  const char* start;
  int early, end, warp, first;
  int sums[MINE][8] = {};
  int targets[SIDE == 1 ? MINE : 1][8];

  DEVICE PanelLoader(const char* voltages, const Work& work, int first, int warp)
      : early(samples_early(work)), end(early + work.samples), warp(warp), first(first) {
    start = voltages + (work.begin - early) * (2 * INPUTS);
    if constexpr (SIDE == 1)
      each_brick([&](int i, int brick) {
#pragma unroll
        for (int s = 0; s < 8; ++s) {
          const u32 element = 64 * brick + 8 * s + lane() / 4;
          targets[i][s] = swizzled(element % INPUTS, element / INPUTS) + lane() % 4 * 4;
          if (INPUTS % 64 == 0 && s) targets[i][s] = targets[i][0] + s * 1024;
        }
      });
  }

  // Starts to copy panel number `panel` to the bricks at `raw`.
  DEVICE void fetch(int panel, u32 raw) const {
    const char* lines = start + i64(panel) * (8 * LINE_BYTES);
    const int ahead = early - panel * PANEL_SAMPLES, left = end - panel * PANEL_SAMPLES;
    auto each_chunk = [&](auto&& copy) {
      each_brick([&](int, int brick) {
        const int chunk = first_chunk(brick) + lane() % 8;
        if (!is_wanted(brick, chunk)) return;
#pragma unroll
        for (int line = lane() / 8, half = 0; half < 2; ++half, line += 4)
          copy(raw + brick * BRICK_BYTES + swizzled(line, lane() % 8), line * LINE_BYTES + 16 * chunk);
      });
    };
    if (ahead <= 0 && left >= PANEL_SAMPLES) return each_chunk([&](u32 to, int byte) { copy_async<16>(to, lines + byte); });
    const int low = max(ahead, 0) * (2 * INPUTS), high = min(left, PANEL_SAMPLES) * (2 * INPUTS);
    each_chunk([&](u32 to, int byte) {
      if (SAMPLES % 8 && INPUTS % 8 && byte < low && byte + 16 > low) {  // A copy can zero a chunk's end, not its start.
#pragma unroll 1
        for (int b = byte; b < byte + 16; b += 2)
          *shared_pointer<u16>(to + b - byte) = b >= low && b < high ? *reinterpret_cast<const u16*>(lines + b) : 0;
      } else {
        const int valid = byte < low ? 0 : max(0, min(16, high - byte));
        copy_async<16>(to, valid ? lines + byte : start, valid);
      }
    });
  }

  // Transposes the bricks at `raw`, whose copies have arrived, into the swizzled panel at `panel`.
  DEVICE void transpose(u32 raw, u32 panel) {
    u32 words[MINE][2][4];
    each_brick([&](int i, int brick) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        load_matrices_transposed(words[i][half], raw + brick * BRICK_BYTES + swizzled(lane() % 8, 4 * half + lane() / 8));
    });
    each_brick([&](int i, int brick) {
      const int row = first_row(brick), target = swizzled(row + 8, brick / STRIDE) - 1024 + lane() % 4 * 4;
#pragma unroll
      for (int s = 0; s < 8; ++s) {
        const u32 word = words[i][s / 4][s % 4];
        if constexpr (SIDE == 1) {
          if (INPUTS % 8 == 0 || 8 * brick + s < INPUTS) *shared_pointer<u32>(panel + targets[i][s]) = word;
        } else {
          if (INPUTS % 8 == 0 || s || row >= 0) *shared_pointer<u32>(panel + target + s * 1024) = word;
          if (SUMS) sums[i][s] = add_imaginary(word, sums[i][s]);
        }
      }
    });
  }

  // Adds this warp's sums of imaginary parts to the tile's, in shared memory.
  DEVICE void add_sums(int* totals) const {
    each_brick([&](int i, int brick) {
#pragma unroll
      for (int s = 0; s < 8; ++s)
        if (const u32 row = first_row(brick) + 8 * s; row < WIDTH) atomicAdd(totals + row, sums[i][s]);
    });
  }

 private:
  static DEVICE int lane() { return threadIdx.x % 32; }

  DEVICE void each_brick(auto&& visit) const {
#pragma unroll
    for (int i = 0; i < MINE; ++i)
      if ((i + 1) * WARPS <= BRICKS || i * WARPS + warp < BRICKS) visit(i, i * WARPS + warp);
  }

  // Where in a line the tile's inputs start, for the sample that `brick` holds.
  DEVICE u32 origin(u32 brick) const { return brick / STRIDE * INPUTS + first; }
  DEVICE int first_chunk(u32 brick) const { return SIDE == 1 ? 8 * brick : origin(brick) / 8 + brick % STRIDE * 8; }

  // The panel's row for this lane's part of the brick's first chunk. It is negative before the tile's first input.
  DEVICE int first_row(u32 brick) const { return brick % STRIDE * 64 + lane() / 4 - (INPUTS % 8 ? origin(brick) % 8 : 0); }

  DEVICE bool is_wanted(int brick, int chunk) const {
    if (SIDE == 1) return INPUTS % 8 == 0 || chunk < INPUTS;
    return (WIDTH % 64 == 0 && INPUTS % WIDTH == 0) || 8 * chunk < origin(brick) + min(WIDTH, INPUTS - first);
  }
};

// The 16 rows from `row` on, and 16 of a panel's samples, as the first operand of a product.
DEVICE void load_rows(u32 (&a)[4], u32 panel, int row, int step) {
  load_matrices(a, panel + row * 128 + swizzled(threadIdx.x % 16, 2 * step + threadIdx.x % 32 / 16));
}
