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
// Other threads may be writing the rest of the word.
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
#end

#if $QUADS
fn word_$W(word: u32) -> u32 { return read_$W(word >> 2u)[word & 3u]; }
#else
fn word_$W(word: u32) -> u32 { return read_$W(word); }
#end
