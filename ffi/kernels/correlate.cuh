// What the correlator's kernels share: which tile a block sums, the exact complex product, and the epilogue.
//
// Operand (item, SAMPLES, INPUTS, 2) int8. Result (item, part, INPUTS, INPUTS, 2): int32 if DIVISOR is 0, and
// otherwise float32 over DIVISOR. A block sums WIDTH x WIDTH visibilities of the lower triangle over SPAN samples.
//
// A word holds (re, im) of one input at two times, so Re V is a plain dot product of words. Im V is one of (im, -re)
// with (re, im), but -128 has no negative. The kernels use ~re = -re - 1, and add the column's sum of im at the end.
#pragma once

constexpr int SIDE = ceil_div(INPUTS, WIDTH), TILES = SIDE * (SIDE + 1) / 2, PARTS = ceil_div(SAMPLES, SPAN);

DEVICE u32 rotated(u32 word) { return __byte_perm(word, 0, 0x2301) ^ 0xFF00FF00; }
DEVICE int add_imaginary(u32 word, int sum) { return __dp4a(int(word), 0x01000100, sum); }

struct Work {
  int first_row, first_column;  // The tile's first inputs.
  i64 begin;                    // Its first sample, counted from the start of the buffer.
  int samples;
  u64 matrix;                   // Which matrix of the result.

  DEVICE Work() {
    const u32 tile = blockIdx.x % TILES, run = blockIdx.x / TILES, part = run % PARTS;
    int row = SIDE == 1 ? 0 : (sqrtf(8.f * tile + 1) - 0.5f) / 2;
    row -= row * (row + 1) / 2 > tile;
    first_row = row * WIDTH, first_column = (tile - row * (row + 1) / 2) * WIDTH;
    begin = i64(run / PARTS) * SAMPLES + i64(part) * SPAN;
    samples = part + 1 < PARTS ? SPAN : SAMPLES - i64(PARTS - 1) * SPAN;
    matrix = run;
  }

  DEVICE bool diagonal() const { return SIDE == 1 || first_row == first_column; }
};

// A tile's sums, in shared memory. A diagonal tile needs only its lower triangle, so a lone one keeps its imaginary
// parts in the upper triangle.
struct Visibilities {
  int values[SIDE == 1 ? WIDTH : 2 * WIDTH][(WIDTH + 1) | 1];

  static DEVICE bool holds(int i, int j) { return SIDE == 1 ? j <= i && i < WIDTH : WIDTH == 128 || (i < WIDTH && j < WIDTH); }
  DEVICE int& at(bool imaginary, int i, int j) { return !imaginary ? values[i][j] : SIDE == 1 ? values[j][i + 1] : values[WIDTH + i][j]; }
  DEVICE int& re(int i, int j) { return at(false, i, j); }
  DEVICE int& im(int i, int j) { return at(true, i, j); }

  // Writes the tile and its mirror image. A diagonal tile needs no `column_sums`: since Im V[j][j] is 0, its
  // diagonal holds minus those sums. Rows from 64 to MIRRORED_END hold, in their first 64 columns, their mirror's sums.
  template <int THREADS, int MIRRORED_END = 0>
  DEVICE void store(const Work& work, const int* column_sums, int2* result) {
    result += work.matrix * INPUTS * INPUTS;
    auto put = [&](int row, int column, int real, int imaginary) {
      if (row >= INPUTS || column >= INPUTS) return;
      auto finish = [](int sum) { return DIVISOR ? __float_as_int(sum / float(DIVISOR ? DIVISOR : 1)) : sum; };
      __stcs(result + i64(row) * INPUTS + column, make_int2(finish(real), finish(imaginary)));
    };
#pragma unroll 4
    for (u32 e = threadIdx.x; e < WIDTH * WIDTH; e += THREADS) {
      const int i = e / WIDTH, j = e % WIDTH;
      if (work.diagonal()) {
        const int high = max(i, j), low = min(i, j);
        const bool mirrored = MIRRORED_END > 64 && low < 64 && high >= 64 && high < MIRRORED_END;
        const int imaginary = mirrored ? im(high, high) - im(high, low) : im(high, low) - im(low, low);
        put(work.first_row + i, work.first_row + j, re(high, low), i > j ? imaginary : -imaginary);
      } else {
        put(work.first_row + i, work.first_column + j, re(i, j), im(i, j) + column_sums[j]);
        put(work.first_column + i, work.first_row + j, re(j, i), -(im(j, i) + column_sums[i]));
      }
    }
  }
};
