// The elements of one operand, by their position from its address.

fn load_$NAME(index: u32) -> $TYPE {
    // A window may begin after the operand does. Its start is then negative, and this sum wraps around.
    let at = index + args.start_$NAME;
#if $WIDE
    return vec2u(word_$W(2u * at), word_$W(2u * at + 1u));
#else
#if $NARROW
    return widen_$DTYPE((word_$W(at / $PER_WORDu) >> (at % $PER_WORDu * $BITSu)) & $MASKu);
#else
    return widen_$DTYPE(word_$W(at));
#end
#end
}

fn store_$NAME(index: u32, value: $TYPE) {
    let at = index + args.start_$NAME;
#if $WIDE
    put_word_$W(2u * at, value.x);
    put_word_$W(2u * at + 1u, value.y);
#else
#if $NARROW
    let shift = at % $PER_WORDu * $BITSu;
    write_bits_$W(at / $PER_WORDu, narrow_$DTYPE(value) << shift, $MASKu << shift);
#else
    put_word_$W(at, narrow_$DTYPE(value));
#end
#end
}

// Stores the word that holds the element at `index`.
fn store_word_$NAME(index: u32, word: u32) { put_word_$W((index + args.start_$NAME) / $PER_WORDu, word); }

// Up to four neighbouring floats. Those from `count` on are 0, unless the operand is aligned and
// `count` is above 0: then they are whatever lies there.
fn load4_$NAME(index: u32, count: u32) -> vec4f { return widen4_$NAME(fetch4_$NAME(index, count)); }

// The same in two steps. Only the second waits for the memory, so other work can go between them.
fn fetch4_$NAME(index: u32, count: u32) -> vec4u {
    var words = vec4u();
#if $ALIGNED
    let at = index + args.start_$NAME;
#if $NARROW
    // Four halves are two words, so `at / 4` counts in those.
    if count > 0u { words = vec4u(two_words_$W(at / 4u), 0u, 0u); }
#else
    if count > 0u { words = four_words_$W(at / 4u); }
#end
#else
#each LANE in 4
    if count > $LANEu { words[$LANE] = bitcast<u32>(load_$NAME(index + $LANEu)); }
#end
#end
    return words;
}

#if $IN_PAIRS
fn widen4_$NAME(words: vec4u) -> vec4f { return vec4f(widen_pair_$DTYPE(words.x), widen_pair_$DTYPE(words.y)); }
#else
fn widen4_$NAME(words: vec4u) -> vec4f { return bitcast<vec4f>(words); }
#end

// Eight neighbouring 16-bit floats as they are stored, or zeros. The operand must move that many.
fn load8_$NAME(index: u32, exists: bool) -> vec4u {
    var words = vec4u();
    if exists { words = four_words_$W((index + args.start_$NAME) / 8u); }
    return words;
}

fn store4_$NAME(index: u32, count: u32, value: vec4f) {
#if $ALIGNED
    let at = index + args.start_$NAME;
    if count >= 4u {
#if $NARROW
        put_two_words_$W(at / 4u, vec2u(narrow_pair_$DTYPE(value.xy), narrow_pair_$DTYPE(value.zw)));
#else
        put_four_words_$W(at / 4u, bitcast<vec4u>(value));
#end
    }
#if $RAGGED
    // The last quad of a line is stored one by one, since what lies behind it may be another tensor's.
    for (var lane = 0u; lane < select(0u, count, count < 4u); lane++) { store_$NAME(index + lane, value[lane]); }
#end
#else
#each LANE in 4
    if count > $LANEu { store_$NAME(index + $LANEu, value[$LANE]); }
#end
#end
}
