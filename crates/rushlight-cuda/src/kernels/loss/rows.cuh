// What the kernels of a fused loss keep for each row.
//
// A row's exponentials are UNIT * exp(logit - shift). The shift is a guess: the logit of the row's label, which is known before
// the product. If the row's largest logit turns out to be far from that, the product runs again with the largest one as
// the shift. All other rows keep theirs, so a row's bits depend on no other row.
//
// With these bounds, which allow a loss of about 72, a sum of up to 2²² exponentials lies between 2⁻⁶⁰ and 2⁷⁸. That leaves a
// float room for the states and the weights of the losses, which its reciprocal is multiplied by.
constexpr float UNIT = 0x1p-48f, LOG2_UNIT = -48.0f, MOST_ABOVE = 72.0f, MOST_BELOW = 8.0f;

INLINE float exponential_of(float logit, float shift) { return quick_exp2(fmaf(logit - shift, LOG2_E, LOG2_UNIT)); }

// Turns a float's bits into an integer of the same order, and back.
INLINE i32 in_order(i32 bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

struct Rows {
    float* start;
    INLINE float& guess(u32 row) const { return start[row]; }
    INLINE i32& largest_in_order(u32 row) const { return ((i32*)start)[ROWS + row]; }
    INLINE float& label_logit(u32 row) const { return start[2 * ROWS + row]; }
    // The sum of the row's exponentials in the tiles that are so many `across`.
    INLINE float& sum(u32 row, u32 across) const { return start[(u64)(3 + across) * ROWS + row]; }

    // These two hold once the product has run.
    INLINE float largest(u32 row) const { return __int_as_float(in_order(largest_in_order(row))); }
    INLINE bool is_well_guessed(u32 row) const {
        const float above = largest(row) - guess(row);
        return above <= MOST_ABOVE && above >= -MOST_BELOW;
    }
    INLINE float final_shift(u32 row) const { return is_well_guessed(row) ? guess(row) : largest(row); }
};

// The bits of the float, whose upper half are those of the bf16.
constexpr u32 MINUS_INFINITY = 0xff800000u;
