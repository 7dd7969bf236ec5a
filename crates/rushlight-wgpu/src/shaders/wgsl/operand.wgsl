// The elements of one operand, by their position from its address.

fn load_$NAME(index: u32) -> $TYPE {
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
    write_$W(2u * at, value.x);
    write_$W(2u * at + 1u, value.y);
#else
#if $NARROW
    let shift = at % $PER_WORDu * $BITSu;
    write_bits_$W(at / $PER_WORDu, narrow_$DTYPE(value) << shift, $MASKu << shift);
#else
    write_$W(at, narrow_$DTYPE(value));
#end
#end
}

// Stores the word that holds the element at `index`.
fn store_word_$NAME(index: u32, word: u32) { write_$W((index + args.start_$NAME) / $PER_WORDu, word); }

// Up to four neighbouring floats. Those from `count` on are 0, unless the operand is aligned and
// `count` is above 0: then they are whatever lies there.
fn load4_$NAME(index: u32, count: u32) -> vec4f {
    var value = vec4f();
#if $ALIGNED
    let at = index + args.start_$NAME;
    if count > 0u {
#if $QUADS
        value = bitcast<vec4f>(read_$W(at >> 2u));
#else
        let low = word_$W(at >> 1u);
        let high = word_$W((at >> 1u) + 1u);
        value = vec4f(widen_$DTYPE(low & 0xffffu), widen_$DTYPE(low >> 16u), widen_$DTYPE(high & 0xffffu), widen_$DTYPE(high >> 16u));
#end
    }
#else
#each LANE in 4
    if count > $LANEu { value[$LANE] = load_$NAME(index + $LANEu); }
#end
#end
    return value;
}

// An aligned operand's `count` is 0 or at least 4.
fn store4_$NAME(index: u32, count: u32, value: vec4f) {
#if $ALIGNED
    let at = index + args.start_$NAME;
    if count > 0u {
#if $QUADS
        write_$W(at >> 2u, bitcast<vec4u>(value));
#else
        write_$W(at >> 1u, narrow_$DTYPE(value.x) | (narrow_$DTYPE(value.y) << 16u));
        write_$W((at >> 1u) + 1u, narrow_$DTYPE(value.z) | (narrow_$DTYPE(value.w) << 16u));
#end
    }
#else
#each LANE in 4
    if count > $LANEu { store_$NAME(index + $LANEu, value[$LANE]); }
#end
#end
}
