// An approximate matmul or convolution as a sum of exact products: what the wgmma and mma.sync kernels share.
//
// Rows are output pixels, and K runs over the window's taps and a group's channels. A matmul has one tap. x reaches
// shared memory once, as it is, and each thread turns its own elements into every term in registers. The weights come
// as the terms that approx_expand.cu has made, or with RAW_WEIGHTS as they are, and are then expanded here.
// Elements of x are floats, the high halves of floats, or a table's codes.
//
// A stage of the pipeline holds STEPS steps of 16 elements of K (see approx_weights.cuh). Thread q of a quad reads
// elements 4q to 4q + 3 of a step. Rows of x that do not start on 16 bytes (SKEWED) are copied from the boundary below,
// and shifted as they are read. Each warp owns ROW_TILES times 16 rows and all TILE_COLUMNS columns.
// Results are (split of K, row, group, column). The kernels' last operand is the result of the launch before, if any.
#pragma once
#include "approx_weights.cuh"
#include "mma.cuh"

constexpr int TILE_ROWS = 8 * 16 * ROW_TILES, SUMS = TILE_COLUMNS / 2, PIXEL = GROUPS * CHANNELS;
constexpr int ROW_BYTES = 16 * sizeof(Element), WEIGHT_BYTES = STEPS * STEP_BYTES;
constexpr u32 TILES = SPLITS * ceil_div(ROWS, TILE_ROWS) * STRIPS;

// x is [row][step], or else [step][row] with the steps a row apart in the banks.
constexpr int ROW_PITCH = SKEWED ? STEPS * ROW_BYTES + 16 : ROW_BYTES;
constexpr int STEP_PITCH = SKEWED ? ROW_BYTES : (TILE_ROWS + 1) * ROW_BYTES;
constexpr int RAW_PITCH = TILE_COLUMNS + 32 / sizeof(Weight);  // It keeps the halves of K in different banks.

struct Origin {  // Where a row's window starts in the image.
  i64 offset;
  int y, x;
};

struct Shared {
  struct alignas(128) Stage {
    u8 weights[WEIGHT_BYTES], x[SKEWED ? TILE_ROWS * ROW_PITCH : STEPS * STEP_PITCH];
    alignas(16) Weight raw[RAW_WEIGHTS ? 16 * STEPS * RAW_PITCH : 1];  // [k][column]
    u32 first_k;
  } stages[STAGES];
  Origin origins[CONVOLUTION ? TILE_ROWS : 1];
  StoreScratch scratch[COLUMNS % 4 ? 8 : 1];
  u32 factors[IS_TABLE ? (1 + RAW_WEIGHTS) * FACTOR_WORDS * COPIES : 1];  // Copies spread the lanes over the banks.
  u64 full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Tile {
  u32 item, split, row, strip, group, column;

  DEVICE Tile(u32 index, const u32* start) {
    item = index / TILES, index %= TILES;
    split = index / (TILES / SPLITS), index %= TILES / SPLITS;
    row = index / STRIPS * TILE_ROWS, strip = index % STRIPS;
    index = first_strip(start) + strip;
    group = index / GROUP_TILES, column = index % GROUP_TILES * TILE_COLUMNS;
  }

  DEVICE const Element* image(const Element* x, const Batch& batch) const {
    return x + batch.item(0, item) * (u64(IMAGES) * HEIGHT * WIDTH * PIXEL) + group * CHANNELS;
  }

  // The tile's first column of raw weights, or the terms of the first of its RUN stages.
  DEVICE const u8* weights(const u8* all, const Batch& batch) const {
    const u64 own = batch.item(1, item);
    return all + (RAW_WEIGHTS ? (own * DEPTH * WEIGHT_PITCH + group * WEIGHT_COLUMNS + column) * sizeof(Weight)
                              : ((own * STRIPS + strip) * SPLITS + split) * RUN * WEIGHT_BYTES);
  }

  DEVICE u32 first_k(u32 stage) const { return (split * RUN + stage) * STEPS * 16; }
};

template <int THREADS>
DEVICE void load_factors(Shared& shared, const u32* factors, u32 thread) {
  if constexpr (IS_TABLE)
#pragma unroll 8
    for (int i = thread; i < int(sizeof(shared.factors) / 4); i += THREADS) shared.factors[i] = factors[i / COPIES];
}

template <int THREADS>
DEVICE void locate_windows(Shared& shared, const Tile& tile, u32 thread) {
  for (u32 i = thread; i < TILE_ROWS; i += THREADS) {
    const u32 row = tile.row + i, line = row / OUT_WIDTH, image = line / OUT_HEIGHT;
    const int y = int(line % OUT_HEIGHT * STRIDE_Y) - PAD_TOP, x = int(row % OUT_WIDTH * STRIDE_X) - PAD_LEFT;
    shared.origins[i] = {((i64(image) * HEIGHT + y) * WIDTH + x) * PIXEL, row < ROWS ? y : HEIGHT, x};
  }
}

// Starts the copies of the tile's stage `stage` of x. What lies outside the image, the rows or K becomes zero.
template <int THREADS>
DEVICE void gather(Shared& shared, u32 slot, const Element* image, const Tile& tile, u32 stage, u32 thread) {
  constexpr u32 PER_ROW = (STEPS * ROW_BYTES + 16 * SKEWED) / COPY_BYTES, AT_ONCE = THREADS / PER_ROW;
  if (THREADS % PER_ROW && thread >= AT_ONCE * PER_ROW) return;
  const u32 byte = thread % PER_ROW * COPY_BYTES, first = thread / PER_ROW;
  const u32 k = tile.first_k(stage) + byte / sizeof(Element);
  const u32 to = shared_address(shared.stages[slot].x) + first * ROW_PITCH +
                 byte / ROW_BYTES * STEP_PITCH + byte % ROW_BYTES;
  const int dy = k / CHANNELS / TAP_COLUMNS * DILATION_Y, dx = k / CHANNELS % TAP_COLUMNS * DILATION_X;
  const Element* from =
      image + (CONVOLUTION ? (i64(dy) * WIDTH + dx) * PIXEL + k % CHANNELS : i64(tile.row + first) * PIXEL + k);
  const int rows = SKEWED || k < DEPTH ? int(ROWS - tile.row - first) : 0;
#pragma unroll(CONVOLUTION || SKEWED ? 4 : 8)
  for (int i = 0; i < TILE_ROWS; i += AT_ONCE) {
    if (TILE_ROWS % AT_ONCE && first + i >= TILE_ROWS) break;
    if constexpr (CONVOLUTION) {
      const Origin origin = shared.origins[first + i];
      const bool inside = k < DEPTH && u32(origin.y + dy) < HEIGHT && u32(origin.x + dx) < WIDTH;
      copy_async<COPY_BYTES>(to + i * ROW_PITCH, from + origin.offset, inside ? COPY_BYTES : 0);
    } else {
      const u8* source = reinterpret_cast<const u8*>(from + i64(i) * PIXEL);
      const int skew = SKEWED ? u64(source) % 16 : 0;
      const int valid = SKEWED ? min(max((DEPTH - int(k)) * int(sizeof(Element)) + skew, 0), 16) : COPY_BYTES;
      copy_async<COPY_BYTES>(to + i * ROW_PITCH, source - skew, i < rows ? valid : 0);
    }
  }
}

// The same for the raw weights.
template <int THREADS>
DEVICE void gather_weights(Shared& shared, u32 slot, const u8* weights, const Tile& tile, u32 stage, u32 thread) {
  constexpr int WIDTH = WEIGHT_COPY_BYTES / sizeof(Weight), PER_ROW = TILE_COLUMNS / WIDTH;
  constexpr int AT_ONCE = THREADS / PER_ROW;
  const u32 first_k = tile.first_k(stage), first = thread / PER_ROW, column = thread % PER_ROW * WIDTH;
  if (thread == 0) shared.stages[slot].first_k = first_k;
  if (AT_ONCE > 16 * STEPS && first >= 16 * STEPS) return;
  const u32 to = shared_address(shared.stages[slot].raw + first * RAW_PITCH + column);
  const Weight* from = reinterpret_cast<const Weight*>(weights) + u64(first_k + first) * WEIGHT_PITCH + column;
  const int rows = tile.column + column < COLUMNS ? int(DEPTH - first_k - first) : 0;
#pragma unroll 8
  for (int i = 0; i < 16 * STEPS; i += AT_ONCE)
    copy_async<WEIGHT_COPY_BYTES>(to + i * RAW_PITCH * sizeof(Weight), from + i64(i) * WEIGHT_PITCH,
                                  i < rows ? WEIGHT_COPY_BYTES : 0);
}

// Turns a stage's raw weights into their terms.
template <int THREADS>
DEVICE void expand_weights(Shared& shared, u32 slot, u32 thread) {
  Shared::Stage& stage = shared.stages[slot];
  const u32* factors = shared.factors + (IS_TABLE ? FACTOR_WORDS * COPIES + thread % COPIES : 0);
  constexpr u32 PARTS = 2 * TILE_COLUMNS;
  __builtin_assume(thread < THREADS);
#pragma unroll(PRODUCTS <= 6 ? 2 : 1)
  for (u32 first = 0; first < STEPS * PARTS; first += THREADS) {
    const int step = (first + thread) / PARTS, part = (first + thread) % PARTS;
    if (STEPS * PARTS < THREADS && step >= STEPS) break;
    auto weight = [&](int k, int column) { return stage.raw[(16 * step + k) * RAW_PITCH + column]; };
    expand_part<COPIES>(stage.weights + step * STEP_BYTES, part, stage.first_k + 16 * step, weight, factors);
  }
}

// The first of a thread's two rows (the other is 8 on) in its warp's row tile `h`.
DEVICE u32 own_row(int h) { return (threadIdx.x / 32 * ROW_TILES + h) * 16 + threadIdx.x % 32 / 4; }

// Reading x again before product `p` keeps the compiler from making all of a long sum's terms ahead, for which it lacks
// registers.
DEVICE bool reads_again(int p) { return !IS_TABLE && PRODUCTS > 6 && p && p % 5 == 0; }

// One thread's elements of one step: four of K, in two rows.
struct Elements {
  u32 words[2][sizeof(Element)];

  // `skew` is the address of the tile's first row, modulo 16.
  DEVICE Elements(const Shared::Stage& stage, int step, u32 row, u32 skew) {
    const u32 q = threadIdx.x % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const u8* line = stage.x + step * STEP_PITCH + (row + 8 * r) * ROW_PITCH;
      if constexpr (SKEWED) {
        const u32 byte = (skew + (row + 8 * r) * PIXEL * u32(sizeof(Element))) % 16;
        const u32* at = reinterpret_cast<const u32*>(line) + byte / 4 + q * sizeof(Element);
#pragma unroll
        for (int i = 0; i < sizeof(Element); ++i)
          words[r][i] = sizeof(Element) < 4 ? __funnelshift_r(at[i], at[i + 1], 8 * byte) : at[i];
      } else {
        const auto four = reinterpret_cast<const Words<sizeof(Element)>*>(line)[q];
#pragma unroll
        for (int i = 0; i < sizeof(Element); ++i) words[r][i] = four.at[i];
      }
    }
  }

  // The registers of the first operand of product `p`.
  DEVICE void term(u32 (&a)[4], int p, const Shared& shared) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32* row = words[i % 2];
      if constexpr (IS_TABLE) {
        auto code = [&](int j) { return code_at<Element>(row, 2 * j + i / 2); };
        a[i] = four_factors<COPIES>(shared.factors + threadIdx.x % COPIES, p, code);
      } else {
        constexpr int FIRST[] = FIRST_BITS, LAST[] = LAST_BITS;
        if constexpr (sizeof(Element) == 2) a[i] = span_pair(row[i / 2], FIRST[p], LAST[p]);
        else a[i] = span_pair(row[i / 2 * 2], row[i / 2 * 2 + 1], FIRST[p], LAST[p]);
      }
    }
  }
};

DEVICE void store(Sum* out, const Tile& tile, const Sum (&sums)[ROW_TILES][SUMS], Shared& shared) {
  constexpr i64 PITCH = GROUPS * COLUMNS;
  const u32 warp = threadIdx.x / 32, row = tile.row + warp * ROW_TILES * 16;
  out += ((u64(tile.item) * SPLITS + tile.split) * ROWS + row) * PITCH + tile.group * COLUMNS + tile.column;
  const int rows = ROWS % TILE_ROWS ? ROWS - int(row) : TILE_ROWS;
  const int columns = COLUMNS % TILE_COLUMNS ? COLUMNS - int(tile.column) : TILE_COLUMNS;
  StoreScratch& scratch = shared.scratch[COLUMNS % 4 ? warp : 0];
#pragma unroll
  for (int h = 0; h < ROW_TILES; ++h) store_sums(out + 16 * h * PITCH, PITCH, rows - 16 * h, columns, scratch, sums[h]);
}
