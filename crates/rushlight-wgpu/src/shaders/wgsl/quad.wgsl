// A thread's four neighbouring columns, from `column` on. Only a row's last quad may have fewer.
let first = column;
let count = $COUNT;
$LOADS
for (var lane = 0u; lane < 4u; lane++) {
    if lane < count {
        let column = first + lane;
$BODY
    }
}
$STORES
