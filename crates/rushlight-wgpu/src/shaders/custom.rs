//! A user's kernel, behind an entry that places its workgroups.

use rushlight_ir::custom::CustomKernel;
use rushlight_ir::plan::Place;

use super::job::{Args, Job, Operand, WORK_OF_ACCESS};
use super::library::USERS_CODE;

pub(super) fn job(kernel: &CustomKernel, places: &[Place]) -> Job {
    let [x, y, z] = kernel.threads;
    let mut code = format!(
        "@compute @workgroup_size({x}, {y}, {z})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) thread: vec3u) {{
    run(first_group() + group, thread);
}}
"
    );
    for (name, value) in kernel.constants() {
        code += &format!("const {name} = {value}u;\n");
    }
    let mut operands = Vec::new();
    for (position, (array, &place)) in kernel.arrays().zip(places).enumerate() {
        let operand = Operand::dense(&array.name, place, array.dtype, array.numel());
        operands.push(if position < kernel.inputs.len() { operand } else { operand.written() });
    }
    // All that is known of its work is that it probably touches each element.
    let elements: usize = operands.iter().map(|operand| operand.len).sum();
    Job {
        name: format!("the kernel {}", kernel.name),
        code: code + USERS_CODE + &kernel.code,
        args: Args::default(),
        operands,
        checks_indices: false,
        groups: kernel.groups,
        work: elements.div_ceil(kernel.groups.iter().product()) as u64 * WORK_OF_ACCESS,
        rounds: 0,
    }
}
