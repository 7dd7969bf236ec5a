// A range of memory that one or more operands lie in. It takes a binding for each page it crosses.
#each PAGE in $PAGES
@group(0) @binding($BINDING + $PAGE) var<storage, read_write> window_$W_$PAGE: array<$CELL>;
#end

fn read_$W(cell: u32) -> $VALUE {
    var at = cell;
#each PAGE in $LAST
    if at < args.cells_$W_$PAGE {
#if $ATOMIC
        return atomicLoad(&window_$W_$PAGE[at]);
#else
        return window_$W_$PAGE[at];
#end
    }
    at -= args.cells_$W_$PAGE;
#end
#if $ATOMIC
    return atomicLoad(&window_$W_$LAST[at]);
#else
    return window_$W_$LAST[at];
#end
}

#if $ATOMIC
// Other threads may be writing the rest of the word. Neither atomic changes their bits, so it does not
// matter what comes between the two.
fn write_bits_$W(cell: u32, bits: u32, mask: u32) {
    var at = cell;
#each PAGE in $LAST
    if at < args.cells_$W_$PAGE {
        atomicAnd(&window_$W_$PAGE[at], ~mask);
        atomicOr(&window_$W_$PAGE[at], bits);
        return;
    }
    at -= args.cells_$W_$PAGE;
#end
    atomicAnd(&window_$W_$LAST[at], ~mask);
    atomicOr(&window_$W_$LAST[at], bits);
}

fn write_$W(cell: u32, bits: u32) { write_bits_$W(cell, bits, 0xffffffffu); }
#else
fn write_$W(cell: u32, value: $VALUE) {
    var at = cell;
#each PAGE in $LAST
    if at < args.cells_$W_$PAGE {
        window_$W_$PAGE[at] = value;
        return;
    }
    at -= args.cells_$W_$PAGE;
#end
    window_$W_$LAST[at] = value;
}

// Only for the end of a line, where no other thread writes the rest of the cell.
fn write_bits_$W(word: u32, bits: u32, mask: u32) { put_word_$W(word, (word_$W(word) & ~mask) | bits); }
#end

// One, two and four words, each counted in its own size.
#if $WORDS in 1
fn word_$W(at: u32) -> u32 { return read_$W(at); }
fn two_words_$W(at: u32) -> vec2u { return vec2u(read_$W(2u * at), read_$W(2u * at + 1u)); }
fn put_word_$W(at: u32, word: u32) { write_$W(at, word); }
fn put_two_words_$W(at: u32, words: vec2u) { write_$W(2u * at, words.x); write_$W(2u * at + 1u, words.y); }
#else
fn word_$W(at: u32) -> u32 { return read_$W(at / $WORDSu)[at % $WORDSu]; }
// This writes the whole cell back. A cell is no wider than any writer's unit, so no other thread has a
// share in it.
fn put_word_$W(at: u32, word: u32) { var cell = read_$W(at / $WORDSu); cell[at % $WORDSu] = word; write_$W(at / $WORDSu, cell); }
#end
#if $WORDS in 2
fn two_words_$W(at: u32) -> vec2u { return read_$W(at); }
fn put_two_words_$W(at: u32, words: vec2u) { write_$W(at, words); }
#end
#if $WORDS in 4
fn two_words_$W(at: u32) -> vec2u { let cell = read_$W(at / 2u); return select(cell.xy, cell.zw, at % 2u == 1u); }
fn four_words_$W(at: u32) -> vec4u { return read_$W(at); }
fn put_four_words_$W(at: u32, words: vec4u) { write_$W(at, words); }
#else
fn four_words_$W(at: u32) -> vec4u { return vec4u(two_words_$W(2u * at), two_words_$W(2u * at + 1u)); }
fn put_four_words_$W(at: u32, words: vec4u) { put_two_words_$W(2u * at, words.xy); put_two_words_$W(2u * at + 1u, words.zw); }
#end
