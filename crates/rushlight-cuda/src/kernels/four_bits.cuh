// Decodes the high four bits of each of 8 bytes, or for `half` 1 the low ones, to four pairs of 16-bit floats.
// `meanings` lies in shared memory, where its 16 floats are in 16 banks.
template <class Stored> INLINE Words<16> decode_eight(const Words<8>& bytes, int half, const float* meanings, float scale) {
    Words<16> pairs;
    EACH(i, 4) {
        // Either shift puts a code at the bits 2 to 5, which makes its byte the offset in the table. The selector 0x4440
        // then picks one byte and fills up with zeros.
        const u32 word = bytes.word[i / 2], offsets = (half == 0 ? word >> 2 : word << 2) & 0x3c3c3c3cu;
        const auto value = [&](int byte) {
            return round_to<Stored>(*(const float*)((const u8*)meanings + __byte_perm(offsets, 0, 0x4440 + byte)) * scale);
        };
        pairs.word[i] = pair_of(value(i % 2 * 2), value(i % 2 * 2 + 1));
    }
    return pairs;
}
