// The scheme for bool and for a modulus of 2: one bit for each element, on 1-bit tensor cores.
//
// They count the places where both lines have a bit. Within a word, element 4j + b is bit 8b + j,
// since four bytes at a time become bits in that order.
#include "planes.cuh"

struct BitScheme : PlainScheme {
  // One line of a register tile that is 32 deep.
  template <class T, int LINES, bool ALONG_K, int WIDTH, bool UNALIGNED>
  static INLINE uint32 word_of(const RegisterTile<T, LINES, 32, ALONG_K, WIDTH, UNALIGNED>& tile,
                               int line) {
    uint32 word = 0, across[4] = {};
    UNROLL
    for (int k = 0; k < 32; ++k) {
      if constexpr (sizeof(T) > 1 || WIDTH < 4) word |= bit(tile.at(line, k)) << k % 4 * 8 + k / 4;
      else if constexpr (!ALONG_K)
        across[k % 4] |= bits<T>(tile.vectors[k][line / WIDTH].words[line % WIDTH / 4]) << k / 4;
      else if (k % 4 == 0)
        word |= bits<T>(tile.vectors[line][k / WIDTH].words[k % WIDTH / 4]) << k / 4;
    }
    return word | gather_bytes(across, line % 4);
  }

  INLINE BitScheme(const Call&, const Problem&, const Packing&, int, int) {}

  template <class Loop>
  INLINE void multiply(Loop& loop, const WorkTile& work) const {
    loop.template run<Bit, Bit>(0, 0, work.first, work.last);
  }

  template <class Loop>
  INLINE Accumulator sum(const Loop& loop, int i) const {
    return convert<Accumulator>(MODULAR ? loop.acc[i] & 1 : loop.acc[i]);
  }

 private:
  template <class T>
  static INLINE uint32 bit(T element) {
    if constexpr (MODULAR) return convert<uint32>(element) & 1;
    else return convert<boolean>(element).byte != 0;
  }

  // The same for each of four bytes.
  template <class T>
  static INLINE uint32 bits(uint32 bytes) {
    constexpr uint32 LOWEST = 0x01010101, REST = 0x7f7f7f7f;
    if constexpr (MODULAR && is_integer<T>) return bytes & LOWEST;
    else return ((bytes & REST) + REST | bytes) >> 7 & LOWEST;
  }
};
