for (var column = start; column < end; column += $STEPu) {
$COLUMNS
}
