#if $PACKS
for (var word_start = start; word_start < end; word_start += $STEPu) {
#each OPERAND in $PACKED
    var packed_$OPERAND = 0u;
#end
    for (var lane = 0u; lane < $LANESu; lane++) {
        let column = word_start + lane;
$BODY
    }
    let column = word_start;
$STORE_WORDS
}
#else
for (var column = start; column < end; column += $STEPu) {
$BODY
}
#end
