// A fused kernel that reduces rows. It passes over a row once for each reduction that needs an
// earlier one; what it loads again comes from the cache.
#if $SHARES_ROWS
#each KIND in $REDUCTIONS
var<workgroup> shares_$KIND: array<type_$KIND, $THREADS>;
#end
var<private> member: u32;
#if $SUBGROUPS
var<private> subgroup: u32;
var<private> subgroups: u32;
var<private> leads_subgroup: bool;
#end

#each KIND in $BY_TREE
fn across_row_$KIND(own: type_$KIND) -> type_$KIND {
    // Others may still be reading the result of the reduction before.
    workgroupBarrier();
    shares_$KIND[member] = own;
    for (var half_way = $THREADSu / 2u; half_way > 0u; half_way /= 2u) {
        workgroupBarrier();
        if member < half_way {
            shares_$KIND[member] = combine_$KIND(shares_$KIND[member], shares_$KIND[member + half_way]);
        }
    }
    workgroupBarrier();
    return shares_$KIND[0];
}
#end

#if $SUBGROUPS
fn across_row_sum_f32(own: f32) -> f32 {
    let share = subgroupAdd(own);
    workgroupBarrier();
    if leads_subgroup { shares_sum_f32[subgroup] = share; }
    workgroupBarrier();
    var sum = 0.0;
    for (var other = 0u; other < subgroups; other++) { sum += shares_sum_f32[other]; }
    return sum;
}
#end
#end

@compute @workgroup_size($THREADS)
fn main(
    @builtin(workgroup_id) local_group: vec3u,
    @builtin(local_invocation_index) thread: u32,
#if $SUBGROUPS
    @builtin(subgroup_id) own_subgroup: u32,
    @builtin(num_subgroups) subgroup_count: u32,
    @builtin(subgroup_invocation_id) place_in_subgroup: u32,
#end
) {
#if $SUBGROUPS
    subgroup = own_subgroup;
    subgroups = subgroup_count;
    leads_subgroup = place_in_subgroup == 0u;
#end
#if $SHARES_ROWS
    member = thread;
    let row = (first_group() + local_group).x;
#else
    // Each thread has a row of its own, and there is no barrier.
    let member = 0u;
    let row = (first_group() + local_group).x * $THREADSu + thread;
    if row >= args.rows { return; }
#end
    let start = member * $LANESu;
    let end = args.cols;
$PASSES
}
