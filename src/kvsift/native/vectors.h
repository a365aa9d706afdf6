// Vectors of LANES numbers. The file that includes this one defines LANES first.

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));

// Returns exp(x) for x <= 0, as a power of 2 times a Taylor series for the remainder.
inline Floats exponential(Floats x) {
  const Ints vanishes = x < -80.0f;
  x = (Floats)((Ints)x & ~vanishes);
  const Ints power = __builtin_convertvector(x * 1.44269504f - 0.5f, Ints);
  const Floats whole = __builtin_convertvector(power, Floats);
  const Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Floats series = rest * (1.0f / 7) + 1;
  for (int term = 6; term > 0; --term) series = series * rest * (1.0f / term) + 1;
  return (Floats)((Ints)(series * (Floats)((power + 127) << 23)) & ~vanishes);
}
