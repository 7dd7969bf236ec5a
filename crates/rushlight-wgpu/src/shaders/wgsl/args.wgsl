struct Args {
#each FIELD in $FIELDS
    $FIELD: u32,
#end
}
@group(0) @binding(0) var<uniform> args: Args;

// Where this dispatch lies in the whole grid.
fn first_group() -> vec3u { return vec3u(args.x, args.y, args.z); }
