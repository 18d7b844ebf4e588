/* What generated loops call. Each function means what numpy's of that name does. */
#include <math.h>
#include <stdint.h>

#define FOR_FLOATS(type, f)                                                                      \
  static inline type maximum_##type(type a, type b) { return a > b || a != a ? a : b; }          \
  static inline type minimum_##type(type a, type b) { return a < b || a != a ? a : b; }          \
  static inline type abs_##type(type a) { return fabs##f(a); }                                   \
  static inline type sign_##type(type a) { return a > 0 ? 1 : a < 0 ? -1 : a; }                  \
  static inline type mod_##type(type a, type b) { return fmod##f(a, b); }                        \
  static inline type floor_divide_##type(type a, type b) { return floor##f(a / b); }             \
  static inline type leaky_relu_##type(type a, type slope) { return a > 0 ? a : a * slope; }     \
  static inline type floor_mod_##type(type a, type b) {                                          \
    type rest = fmod##f(a, b);                                                                   \
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;                                 \
  }

FOR_FLOATS(float, f)
FOR_FLOATS(double, )

/* A choice by bits. Of a branch, GCC 12 makes masked loads, and some of those wrongly. */

static inline uint64_t chosen_unsigned(uint8_t test, uint64_t yes, uint64_t no) {
  return no ^ ((yes ^ no) & -(uint64_t)test);
}

static inline int64_t chosen_signed(uint8_t test, int64_t yes, int64_t no) {
  return no ^ ((yes ^ no) & -(int64_t)test);
}

#define BY_BITS(type, whole)                                                    \
  static inline type type##_of_bits(whole bits) {                               \
    return ((union { whole bits; type number; }){.bits = bits}).number;         \
  }                                                                             \
  static inline whole bits_of_##type(type number) {                             \
    return ((union { whole bits; type number; }){.number = number}).bits;       \
  }                                                                             \
  static inline type chosen_##type(uint8_t test, type yes, type no) {           \
    whole differences = bits_of_##type(yes) ^ bits_of_##type(no);               \
    return type##_of_bits(bits_of_##type(no) ^ (differences & -(whole)test));   \
  }

BY_BITS(float, uint32_t)
BY_BITS(double, uint64_t)

/* libm's functions take one number at a time, and a compiler puts these in vectors. */

static inline float multiply_add(float a, float b, float c) {
#if defined __FMA__ || defined __aarch64__
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

/* 2^n times a series in the rest. The power comes in halves, so that it may overflow or vanish. */
static inline float exp_float(float x) {
  const float whole_numbers = 0x1.8p23f; /* a sum with it is rounded to one */
  x = chosen_float(fabsf(x) > 104, copysignf(104, x), x);
  float shifted = multiply_add(x, 1.44269504f, whole_numbers);
  float n = shifted - whole_numbers;
  float r = multiply_add(n, 2.12194440e-4f, multiply_add(n, -0.693359375f, x));
  /* The terms go in pairs, so that few steps wait for each other. */
  float square = r * r;
  float tail = multiply_add(r, 1 / 5040.f, 1 / 720.f);
  tail = multiply_add(square, tail, multiply_add(r, 1 / 120.f, 1 / 24.f));
  tail = multiply_add(square, tail, multiply_add(r, 1 / 6.f, 0.5f));
  float series = 1 + multiply_add(square, tail, r);
  uint32_t exponents = bits_of_float(shifted) - bits_of_float(whole_numbers) + 2 * 127;
  return series * float_of_bits(exponents / 2 << 23) * float_of_bits((exponents + 1) / 2 << 23);
}

static inline float tanh_float(float x) {
  float s = x * x;
  float tail = multiply_add(s, multiply_add(s, 62 / 2835.f, -17 / 315.f), 2 / 15.f);
  float near = multiply_add(x * s, multiply_add(s, tail, -1 / 3.f), x);
  float far = copysignf(1 - 2 / (exp_float(2 * fabsf(x)) + 1), x);
  return chosen_float(s < 0.0625f, near, far);
}

static inline double exp_double(double x) { return exp(x); }
static inline double tanh_double(double x) { return tanh(x); }

/* verify/wires.py has the same for the reference. */
static inline uint64_t mixed(uint64_t counter) {
  const uint64_t key = 0x58B4E7C16D3A92F5; /* odd, and with no digit twice in either half */
  const uint64_t addends[] = {counter * key, (counter + 1) * key};
  uint64_t x = addends[0], square = 0;
  for (int round = 0; round < 4; round++) {
    square = x * x + addends[round % 2];
    x = square << 32 | square >> 32;
  }
  return square + ((x * x + addends[0]) >> 32);
}

/* A check before the loop has refused a divisor of 0, and put 1 for -1. */
#define FOR_INTEGERS(kind, type)                                               \
  static inline type maximum_##kind(type a, type b) { return a > b ? a : b; } \
  static inline type minimum_##kind(type a, type b) { return a < b ? a : b; } \
  static inline type mod_##kind(type a, type b) { return a % b; }

FOR_INTEGERS(signed, int64_t)
FOR_INTEGERS(unsigned, uint64_t)

static inline int64_t abs_signed(int64_t a) { return a < 0 ? -a : a; }
static inline uint64_t abs_unsigned(uint64_t a) { return a; }
static inline int64_t sign_signed(int64_t a) { return (a > 0) - (a < 0); }
static inline uint64_t sign_unsigned(uint64_t a) { return a > 0; }
static inline uint64_t floor_mod_unsigned(uint64_t a, uint64_t b) { return a % b; }
static inline uint64_t floor_divide_unsigned(uint64_t a, uint64_t b) { return a / b; }

static inline int64_t floor_mod_signed(int64_t a, int64_t b) {
  int64_t rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

static inline int64_t floor_divide_signed(int64_t a, int64_t b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static inline int64_t wrapped(int64_t index, int64_t size) {
  return (uint64_t)index < (uint64_t)size ? index : floor_mod_signed(index, size);
}

/* NaN, and what no 64 bits hold, give `least`. */
static inline int64_t truncated(double x, int64_t least) {
  if (x >= 0x1p63) return x < 0x1p64 ? (int64_t)(uint64_t)x : least;
  return x >= -0x1p63 ? (int64_t)x : least;
}

static inline int quantized(float x, float least, float greatest) {
  return (int)nearbyintf(x > least ? (x < greatest ? x : greatest) : least);
}

/* Not every compiler has a type for float16. */

static inline float of_half(uint16_t half) {
  int exponent = half >> 10 & 31, digits = half & 1023;
  float size = exponent ? ldexpf(digits + 1024, exponent - 25) : ldexpf(digits, -24);
  if (exponent == 31) size = digits ? NAN : INFINITY;
  return half >> 15 ? -size : size;
}

static inline uint16_t to_half(double x) {
  int sign = signbit(x) ? 0x8000 : 0, exponent = 0;
  if (x != x) return 0x7e00;
  if (fabs(x) >= 65520) return sign | 0x7c00;
  frexp(x, &exponent);
  if (exponent < -13 || x == 0) exponent = -13;
  /* Digits that round up to the next power of two carry into the exponent. */
  return sign | (((exponent + 13) << 10) + (int)nearbyint(ldexp(fabs(x), 11 - exponent)));
}

/* A heapsort of the positions along a line, by KEY(position), in PLACE(0) to PLACE(count - 1).
 * Equal keys keep their order, and NaN is the largest. */

#define IS_LESS(a, b) ((a) < (b) || ((b) != (b) && (a) == (a)))

#define COMES_BEFORE(p, q, is_down)                                  \
  ({                                                                 \
    int64_t first = (p), second = (q);                               \
    __auto_type one = KEY(first);                                    \
    __auto_type other = KEY(second);                                 \
    IS_LESS(one, other)   ? !(is_down)                               \
    : IS_LESS(other, one) ? (is_down)                                \
                          : first < second;                          \
  })

#define SORT_PLACES(count, is_down)                                                           \
  for (int64_t k = 0; k < (count); k++) PLACE(k) = k;                                         \
  for (int64_t unheaped = (count) / 2, left = (count); left > 1;) {                           \
    int64_t at = 0, sinking;                                                                  \
    if (unheaped) {                                                                           \
      at = --unheaped;                                                                        \
      sinking = PLACE(at);                                                                    \
    } else {                                                                                  \
      left--;                                                                                 \
      sinking = PLACE(left);                                                                  \
      PLACE(left) = PLACE(0);                                                                 \
    }                                                                                         \
    for (int64_t child = 2 * at + 1; child < left; at = child, child = 2 * at + 1) {          \
      child += child + 1 < left && COMES_BEFORE(PLACE(child), PLACE(child + 1), is_down);     \
      if (!COMES_BEFORE(sinking, PLACE(child), is_down)) break;                               \
      PLACE(at) = PLACE(child);                                                               \
    }                                                                                         \
    PLACE(at) = sinking;                                                                      \
  }
