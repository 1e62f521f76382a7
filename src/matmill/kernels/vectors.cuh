// Finding elements in memory, and loading or storing several neighbours in one instruction.
#include "types.cuh"

template <class To, class From>
INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <int BYTES>
using Unsigned = conditional_t<BYTES == 1, uint8, conditional_t<BYTES == 2, uint16, uint32>>;

// Narrow elements are held in whole words, or the compiler would give each its own register.
template <class T, int N>
struct alignas(smaller<int>(N * sizeof(T), 16)) Vector {
  using Word = conditional_t<(sizeof(T) < 4), Unsigned<N * sizeof(T)>, T>;
  static constexpr int PER_WORD = sizeof(Word) / sizeof(T), BITS = 8 * sizeof(T);
  Word words[N / PER_WORD];

  INLINE T operator[](int i) const {
    if constexpr (sizeof(T) >= 4) return words[i];
    else return bit_cast<T>(Unsigned<sizeof(T)>(words[i / PER_WORD] >> i % PER_WORD * BITS));
  }

  // Call this at most once for each element, on a vector that began as zeros.
  INLINE void set(int i, T value) {
    if constexpr (sizeof(T) >= 4) words[i] = value;
    else words[i / PER_WORD] |= uint32(bit_cast<Unsigned<sizeof(T)>>(value)) << i % PER_WORD * BITS;
  }
};

template <int N, class T>
INLINE Vector<T, N> load(const T* from) {
  return *reinterpret_cast<const Vector<T, N>*>(from);
}

template <int N, class T>
INLINE void store(T* to, const Vector<T, N>& values) {
  *reinterpret_cast<Vector<T, N>*>(to) = values;
}

// Whether the aligned word that holds `element` goes on past `end`.
template <class T>
INLINE bool overhangs(const T* element, const T* end) {
  return (reinterpret_cast<uint64>(element) | 3) >= reinterpret_cast<uint64>(end);
}

// The word that overhangs `end`, read without what lies past it.
INLINE uint32 last_word(const void* end) {
  const auto* byte = static_cast<const uint8*>(end);
  uint32 word = 0;
  while (reinterpret_cast<uint64>(byte) % 4) word = word << 8 | *--byte;
  return word;
}

// Loads narrow elements from any address, by shifting the aligned words that hold them into place.
// It gives zeros unless `inside`, because a branch round the call would make each load wait for the
// last. Words that hold none of the first `valid` are not read. None may overhang the array's end.
template <int N, class T>
INLINE Vector<T, N> load_unaligned(const T* from, bool inside, int valid = N) {
  constexpr int WORDS = N * sizeof(T) / 4;
  const int skipped = reinterpret_cast<uint64>(from) % 4;
  const auto* first =
      reinterpret_cast<const uint32*>(reinterpret_cast<const uint8*>(from) - skipped);
  uint32 words[WORDS + 1];
  UNROLL
  for (int i = 0; i <= WORDS; ++i)
    words[i] = inside && (i == 0 || 4 * i - skipped < valid * int(sizeof(T))) ? first[i] : 0;
  Vector<T, N> values;
  UNROLL
  for (int i = 0; i < WORDS; ++i)
    values.words[i] = (uint64(words[i + 1]) << 32 | words[i]) >> 8 * skipped;
  return values;
}

// Only the first `valid` elements exist; the rest read as zero.
template <int N, bool UNALIGNED = false, class T>
INLINE Vector<T, N> load_partial(const T* from, int valid) {
  if (!UNALIGNED && valid >= N) return load<N>(from);
  Vector<T, N> values = {};
  UNROLL
  for (int i = 0; i < N - !UNALIGNED; ++i)
    if (i < valid) values.set(i, from[i]);
  return values;
}

template <int N, class T>
INLINE void store_partial(T* to, const Vector<T, N>& values, int valid) {
  if (valid >= N) return store(to, values);
  UNROLL
  for (int i = 0; i < N - 1; ++i)
    if (i < valid) to[i] = values[i];
}

// Gathers the same byte of four words. Bytes 0 and 1 share two of three permutes, as do 2 and 3.
INLINE uint32 gather_bytes(const uint32 (&words)[4], int byte) {
  const int pair = byte & 2 ? 0x7362 : 0x5140;
  return __byte_perm(__byte_perm(words[0], words[1], pair), __byte_perm(words[2], words[3], pair),
                     byte % 2 ? 0x7632 : 0x5410);
}

// How many of `most` positions from `first` lie before `end`.
INLINE int valid_count(int64 first, int64 end, int most) {
  return larger<int64>(0, smaller<int64>(end - first, most));
}

// Where a flat, row-major index lies in an array with these sizes and strides.
template <int AXES>
INLINE int64 offset_in(const int64 (&sizes)[AXES], const int64 (&strides)[AXES], int64 index) {
  int64 total = 0;
  UNROLL
  for (int axis = AXES - 1; axis > 0; --axis) {
    total += index % sizes[axis] * strides[axis];
    index /= sizes[axis];
  }
  return total + index * strides[0];
}
