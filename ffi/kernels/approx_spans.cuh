// The terms of floats: spans of their significands' bits, as pairs of bfloat16.
#pragma once

DEVICE u32 subtract_pairs(u32 a, u32 b) {
  constexpr u32 MINUS_ONES = 0xbf80bf80;
  u32 difference;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(difference) : "r"(b), "r"(MINUS_ONES), "r"(a));
  return difference;
}

// Significand bits `first` to before `last` of a pair of bfloat16.
DEVICE u32 span_pair(u32 pair, int first, int last) {
  auto tops = [&](int bits) { return pair & (0xffff << (8 - bits) & 0xffff) * 0x10001u; };
  return first ? subtract_pairs(tops(last), tops(first)) : tops(last);
}

// The same of two floats, as a pair of bfloat16.
DEVICE u32 span_pair(u32 u, u32 v, int first, int last) {
  if (last <= 8) return span_pair(__byte_perm(u, v, 0x7632), first, last);  // The high halves hold all that is needed.
  auto top = [](u32 x, int bits) { return __uint_as_float(x & ~0u << (24 - bits)); };
  auto span = [&](u32 x) { return __float_as_uint(top(x, last) - top(x, first)); };
  return __byte_perm(span(u), span(v), 0x7632);
}
