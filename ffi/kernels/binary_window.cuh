// The first operand as images of packed pixels, (image, y, x, TAP_WORDS). A row is the pixels under one position of a
// convolution's window. The rows of a matrix are images of one pixel, and all of this arithmetic then folds away.
#pragma once
#include "binary.cuh"

template <int SIZE_, int WINDOW_, int STRIDE, int BEFORE, int DILATION, int INPUT_DILATION, int OUTPUT_, int LOW, int HIGH>
struct Axis {
  static constexpr int SIZE = SIZE_, WINDOW = WINDOW_, OUTPUT = OUTPUT_;

  // The first LOW and last HIGH outputs see padding. Each is a kind of its own, and those between them are one kind.
  static constexpr int KINDS = LOW + HIGH + (LOW + HIGH < OUTPUT);
  static DEVICE int kind(int output) {
    return KINDS == 1 ? 0 : output < OUTPUT - HIGH ? min(output, LOW) : output - OUTPUT + KINDS;
  }

  // The pixel under this tap of this output's window, or -1 for padding.
  static DEVICE int pixel(int output, int tap) {
    const u32 at = output * STRIDE - BEFORE + tap * DILATION;
    const bool inside = LOW + HIGH == 0 || (at % INPUT_DILATION == 0 && at <= (SIZE - 1) * INPUT_DILATION);
    return inside ? int(at / INPUT_DILATION) : -1;
  }
};

using Y = Axis<Y_AXIS>;
using X = Axis<X_AXIS>;
constexpr int KINDS = Y::KINDS * X::KINDS;
constexpr i64 IMAGE_WORDS = i64(Y::SIZE) * X::SIZE * TAP_WORDS, A_SIZE = ROWS / Y::OUTPUT / X::OUTPUT * IMAGE_WORDS;

struct Window {
  u32 image, y, x;

  // Rows past the end repeat the last.
  static DEVICE Window of_row(u32 row) {
    row = min(row, u32(ROWS - 1));
    return {row / X::OUTPUT / Y::OUTPUT, row / X::OUTPUT % Y::OUTPUT, row % X::OUTPUT};
  }

  DEVICE int kind() const { return Y::kind(y) * X::KINDS + X::kind(x); }

  // Whether this word of the row lies in the image, and if so, where in the operand.
  DEVICE bool find(u32 word, i64& index) const {
    const u32 tap = TAPS == 1 ? 0 : word / TAP_WORDS;
    const int row = Y::pixel(y, tap / X::WINDOW), column = X::pixel(x, tap % X::WINDOW);
    index = image * IMAGE_WORDS + (u32(row) * X::SIZE + column) * TAP_WORDS + (word - tap * TAP_WORDS);
    return word < WORDS && row >= 0 && column >= 0;
  }
};
