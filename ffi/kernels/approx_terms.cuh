// An approximate matmul or convolution as a sum of exact tensor-core products: what the wgmma and mma.sync kernels share.
//
// Rows are output pixels, and K runs over the window's taps and a group's channels. A matmul has one tap. The first
// operand reaches shared memory once, as it is, and each thread turns its own elements into every term in registers:
// bit spans of a float for a truncated multiplier, or four int8 factors a word, looked up by code, for a table.
//
// A step is 16 elements of K and takes PRODUCTS instructions. A stage of the pipeline holds STEPS steps:
//   x        [step][row][16 elements]. Thread q of a quad reads elements 4q to 4q + 3 of its rows
//   weights  [step][product][column / 8][half of K][column % 8][16 bytes], as the second operand lies in memory,
//            with K and the columns permuted to suit the threads
// Each warp owns ROW_TILES times 16 rows and all TILE_COLUMNS columns. Results are (split of K, row, group, column).
#pragma once
#include "approx.cuh"
#include "mma.cuh"

constexpr bool IS_TABLE = sizeof(Element) < 4;
constexpr int TILE_ROWS = 8 * 16 * ROW_TILES, SUMS = TILE_COLUMNS / 2;
constexpr int DEPTH = TAP_ROWS * TAP_COLUMNS * CHANNELS, PIXEL = GROUPS * CHANNELS;
constexpr int ROW_BYTES = 16 * sizeof(Element), PRODUCT_BYTES = 32 * TILE_COLUMNS;
constexpr int WEIGHT_BYTES = STEPS * PRODUCTS * PRODUCT_BYTES;

// Rows of bytes that start anywhere (SKEWED) are copied from the 16-byte boundary below, and shifted as they are read.
constexpr int PLANES = STEPS + SKEWED, PLANE_BYTES = TILE_ROWS * ROW_BYTES + PLANE_PADDING;

constexpr int COLUMN_TILES = GROUPS * ceil_div(COLUMNS, TILE_COLUMNS);
constexpr u32 TILES = SPLITS * ceil_div(ROWS, TILE_ROWS) * COLUMN_TILES;

struct Origin {  // Where a row's window starts in the image.
  i64 offset;
  int y, x;
};

struct Shared {
  struct alignas(128) Stage {
    u8 weights[WEIGHT_BYTES], x[PLANES * PLANE_BYTES];
  } stages[STAGES];
  Origin origins[CONVOLUTION ? TILE_ROWS : 1];
  u32 factors[IS_TABLE ? PRODUCTS / 2 * CODES * COPIES : 1];  // [word][code][copy]: copies spread lanes over the banks.
  u64 full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Tile {
  u32 item, split, row, group, column;

  DEVICE explicit Tile(u32 index) {
    constexpr u32 PER_GROUP = COLUMN_TILES / GROUPS;
    item = index / TILES, index %= TILES;
    split = index / (TILES / SPLITS), index %= TILES / SPLITS;
    row = index / COLUMN_TILES * TILE_ROWS, index %= COLUMN_TILES;
    group = index / PER_GROUP, column = index % PER_GROUP * TILE_COLUMNS;
  }

  DEVICE const Element* image(const Element* x, const Batch& batch) const {
    return x + batch.item(0, item) * (u64(IMAGES) * HEIGHT * WIDTH * PIXEL) + group * CHANNELS;
  }

  // The weights of the first of this tile's RUN stages.
  DEVICE const u8* weights(const u8* all, const Batch& batch) const {
    const u64 strip = batch.item(1, item) * COLUMN_TILES + group * (COLUMN_TILES / GROUPS) + column / TILE_COLUMNS;
    return all + (strip * SPLITS + split) * RUN * WEIGHT_BYTES;
  }
};

template <int THREADS>
DEVICE void load_factors(Shared& shared, const u32* factors, u32 thread) {
  if constexpr (IS_TABLE)
#pragma unroll 8
    for (int i = thread; i < PRODUCTS / 2 * CODES * COPIES; i += THREADS) shared.factors[i] = factors[i / COPIES];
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
  constexpr u32 PER_ROW = PLANES * ROW_BYTES / COPY_BYTES, AT_ONCE = THREADS / PER_ROW;
  if (THREADS % PER_ROW && thread >= AT_ONCE * PER_ROW) return;
  const u32 byte = thread % PER_ROW * COPY_BYTES, first = thread / PER_ROW;
  const u32 k = (tile.split * RUN + stage) * STEPS * 16 + byte / sizeof(Element);
  const u32 to = shared_address(shared.stages[slot].x) + byte / ROW_BYTES * PLANE_BYTES + byte % ROW_BYTES + first * ROW_BYTES;
  const int dy = k / CHANNELS / TAP_COLUMNS * DILATION_Y, dx = k / CHANNELS % TAP_COLUMNS * DILATION_X;
  const Element* from = image + (CONVOLUTION ? (i64(dy) * WIDTH + dx) * PIXEL + k % CHANNELS : i64(tile.row + first) * PIXEL + k);
  const int rows = SKEWED || k < DEPTH ? int(ROWS - tile.row - first) : 0;
#pragma unroll 4
  for (int i = 0; i < TILE_ROWS; i += AT_ONCE) {
    if (TILE_ROWS % AT_ONCE && first + i >= TILE_ROWS) break;
    if constexpr (CONVOLUTION) {
      const Origin origin = shared.origins[first + i];
      const bool inside = k < DEPTH && u32(origin.y + dy) < HEIGHT && u32(origin.x + dx) < WIDTH;
      copy_async<COPY_BYTES>(to + i * ROW_BYTES, from + origin.offset, inside ? COPY_BYTES : 0);
    } else {
      const Element* source = from + i64(i) * PIXEL;
      const int skew = SKEWED ? u64(source) % 16 : 0;
      const int valid = SKEWED ? min(max(DEPTH - int(k) + skew, 0), 16) : COPY_BYTES;
      copy_async<COPY_BYTES>(to + i * ROW_BYTES, source - skew, i < rows ? valid : 0);
    }
  }
}

// The first of a thread's two rows (the other is 8 on) in its warp's row tile `h`.
DEVICE u32 own_row(int h) { return (threadIdx.x / 32 * ROW_TILES + h) * 16 + threadIdx.x % 32 / 4; }

// The leading `bits` significand bits of a float.
DEVICE float top(u32 x, int bits) { return __uint_as_float(x & ~0u << (24 - bits)); }

// The high halves of two floats, which are their values as bfloat16 if the low halves are zero.
DEVICE u32 high_halves(u32 first, u32 second) { return __byte_perm(first, second, 0x7632); }

// One thread's elements of one step: four of K, in two rows.
struct Elements {
  u32 words[2][sizeof(Element)];

  // `skew` is the address of the tile's first row, modulo 16.
  DEVICE Elements(const Shared::Stage& stage, int step, u32 row, u32 skew) {
    const u32 q = threadIdx.x % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const u8* line = stage.x + step * PLANE_BYTES + (row + 8 * r) * ROW_BYTES;
      if constexpr (SKEWED) {
        const u32 byte = (skew + (row + 8 * r) * PIXEL) % 16 + 4 * q;
        auto word = [&](u32 at) { return *reinterpret_cast<const u32*>(line + at / 16 * PLANE_BYTES + (at & 12)); };
        words[r][0] = __funnelshift_r(word(byte), word(byte + 4), 8 * byte);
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
        const u32 code = code_at<Element>(row, p % 2 * 2 + i / 2);
        a[i] = shared.factors[(p / 2 * CODES + code) * COPIES + threadIdx.x % COPIES];
      } else {
        constexpr int FIRST[] = FIRST_BITS, LAST[] = LAST_BITS;
        const u32 u = row[i / 2 * 2], v = row[i / 2 * 2 + 1];
        auto span = [&](u32 x) { return __float_as_uint(top(x, LAST[p]) - top(x, FIRST[p])); };
        a[i] = FIRST[p] ? high_halves(span(u), span(v)) : high_halves(u, v) & (0xffff << (8 - LAST[p]) & 0xffff) * 0x10001u;
      }
    }
  }
};

// The weights' columns are permuted so that a thread holds four neighbours in every 16.
DEVICE void store(Sum* out, const Tile& tile, const Sum (&sums)[ROW_TILES][SUMS]) {
  constexpr i64 PITCH = GROUPS * COLUMNS;
  const u32 column = tile.column + threadIdx.x % 4 * 4;
  out += (u64(tile.item) * SPLITS + tile.split) * ROWS * PITCH + tile.group * COLUMNS + column;
#pragma unroll
  for (int r = 0; r < 2 * ROW_TILES; ++r) {
    const u32 row = tile.row + own_row(r / 2) + r % 2 * 8;
    if (row >= ROWS) break;
#pragma unroll
    for (int c = 0; c < TILE_COLUMNS; c += 16) {
      const Sum* d = sums[r / 2] + c / 2 + r % 2 * 2;
      store_four<TILE_COLUMNS>(out + row * PITCH + c, column + c, {d[0], d[1], d[4], d[5]});
    }
  }
}
