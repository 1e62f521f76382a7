// What the emulator keeps in a CUtensorMap's 128 bytes. The innermost axis comes first.
struct EmulatedTensorMap {
  unsigned long long address, strides[5];  // In bytes; the first is an element's size.
  unsigned shape[5], box[5], swizzle_bytes;
};
