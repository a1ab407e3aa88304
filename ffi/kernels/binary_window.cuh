// The first operand as images of packed pixels, (image, y, x, TAP_WORDS). A row is the pixels under one position of a
// convolution's window. The rows of a matrix are images of one pixel, and all of this arithmetic then folds away.
#pragma once
#include "binary.cuh"

template <int SIZE_, int WINDOW_, int STRIDE, int BEFORE, int DILATION_, int SPACING_, int OUTPUT_, int LOW, int HIGH>
struct Axis {
  static constexpr int SIZE = SIZE_, WINDOW = WINDOW_, DILATION = DILATION_, SPACING = SPACING_, OUTPUT = OUTPUT_;

  // The first LOW and last HIGH outputs see padding. Each is a kind of its own, and those between them are one kind.
  static constexpr int KINDS = LOW + HIGH + (LOW + HIGH < OUTPUT);
  static DEVICE int kind(int output) {
    return KINDS == 1 ? 0 : output < OUTPUT - HIGH ? min(output, LOW) : output - OUTPUT + KINDS;
  }

  // Places count from the first pixel, and pixels are SPACING (the input's dilation) apart.
  static DEVICE int start(int output) { return output * STRIDE - BEFORE; }
  static DEVICE bool has_pixel(u32 at) { return LOW + HIGH == 0 || (at % SPACING == 0 && at <= (SIZE - 1) * SPACING); }
};

using Y = Axis<Y_AXIS>;
using X = Axis<X_AXIS>;
constexpr int KINDS = Y::KINDS * X::KINDS;
constexpr i64 IMAGE_WORDS = i64(Y::SIZE) * X::SIZE * TAP_WORDS, A_SIZE = ROWS / Y::OUTPUT / X::OUTPUT * IMAGE_WORDS;

DEVICE int window_kind(u32 row) { return Y::kind(row / X::OUTPUT % Y::OUTPUT) * X::KINDS + X::kind(row % X::OUTPUT); }

struct Window {
  static constexpr bool SPACED = Y::SPACING * X::SPACING > 1;
  const u32* origin;  // The image if SPACED. Otherwise the window's corner, from which all rows' taps lie equally far.
  int y, x;

  // Rows past the end repeat the last.
  static DEVICE Window of_row(const u32* a, u32 row) {
    row = min(row, u32(ROWS - 1));
    const int y = Y::start(row / X::OUTPUT % Y::OUTPUT), x = X::start(row % X::OUTPUT);
    return {a + row / X::OUTPUT / Y::OUTPUT * IMAGE_WORDS + (SPACED ? 0 : (y * X::SIZE + x) * TAP_WORDS), y, x};
  }

  // Whether this word of the row lies in the image, and if so, where.
  DEVICE bool find(u32 word, const u32*& address) const {
    const u32 tap = TAPS == 1 ? 0 : word / TAP_WORDS;
    const int down = tap / X::WINDOW * Y::DILATION, across = tap % X::WINDOW * X::DILATION;
    const int pixel = SPACED ? (y + down) / Y::SPACING * X::SIZE + (x + across) / X::SPACING : down * X::SIZE + across;
    address = origin + (pixel * TAP_WORDS + int(word - tap * TAP_WORDS));
    return word < WORDS && Y::has_pixel(y + down) && X::has_pixel(x + across);
  }
};
