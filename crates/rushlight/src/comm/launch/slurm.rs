//! Reading Slurm's variables. A lone command may inherit those of one of `srun`'s tasks.

use std::fs;

/// Slurm's higher step numbers are for batch scripts and the shell of `salloc`.
const LAST_SRUN_STEP: u32 = 0xffff_fff0;

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

pub(super) fn is_in_step(variable: Variables) -> bool {
    let step = variable("SLURM_STEP_ID").and_then(|step| step.parse::<u32>().ok());
    step.is_some_and(|step| step <= LAST_SRUN_STEP)
}

/// Whether a batch script or a user's shell started this process, and no other like it.
pub(super) fn runs_alone(rank: usize, variable: Variables) -> bool {
    let read =
        |process: &str, file: &str| fs::read_to_string(format!("/proc/{process}/{file}")).ok();
    decide(rank, variable, &read)
}

fn decide(rank: usize, variable: Variables, read: &dyn Fn(&str, &str) -> Option<String>) -> bool {
    if !is_in_step(variable) {
        return variable("SLURM_JOB_NODELIST").is_some();
    }
    if rank > 0 {
        return false;
    }
    // A job that was submitted from within a step inherits that step's number.
    let task = variable("SLURM_TASK_PID").unwrap_or_default();
    let is_batch_script = read(&task, "cmdline").is_some_and(|it| it.contains("/slurm_script"));
    if is_batch_script || variable("SLURM_STEP_NUM_TASKS").as_deref() == Some("1") {
        return true;
    }
    if variable("SLURM_PTY_PORT").is_none() {
        return false;
    }
    // The tasks of an `srun` that is typed into the shell of `srun --pty` inherit that variable too.
    // Only a shell at a terminal gives each command a process group of its own.
    let process = |id: &str| Process::parse(&read(id, "stat")?);
    match (process(&task), process("self")) {
        (Some(task), Some(own)) => task.has_terminal && task.group != own.group,
        _ => true,
    }
}

struct Process {
    group: String,
    has_terminal: bool,
}

impl Process {
    /// From its file `stat`: after the name come the state, parent, group, session and terminal.
    fn parse(stat: &str) -> Option<Process> {
        let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let [_, _, group, _, terminal, ..] = fields[..] else { return None };
        Some(Process { group: group.into(), has_terminal: terminal != "0" })
    }
}

/// The first host of a list such as `gpu[03-05,09],big1`.
pub(super) fn first_host(list: &str) -> String {
    let (mut host, mut rest) = (String::new(), list);
    while let Some((start, range)) = rest.split_once('[')
        && !start.contains(',')
    {
        let (numbers, after) = range.split_once(']').unwrap_or((range, ""));
        host += start;
        host += numbers.split([',', '-']).next().unwrap_or("");
        rest = after;
    }
    host + rest.split(',').next().unwrap_or("")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_host_of_a_list_keeps_its_zeros() {
        let lists = ["a", "a1,b[2-3]", "gpu[03-05,09],big1", "r[1,2]n[007-9]x,b"];
        assert_eq!(lists.map(first_host), ["a", "a1", "gpu03", "r1n007x"]);
    }

    #[test]
    fn the_task_that_slurm_started_tells_a_typed_command_from_a_rank() {
        let variable = |name: &str| match name {
            "SLURM_STEP_ID" | "SLURM_PTY_PORT" | "SLURM_TASK_PID" => Some("7".to_owned()),
            _ => None,
        };
        for (command, terminal, own_group, is_alone) in [
            ("bash", 34816, 9, true),
            ("bash\0train.sh", 34816, 7, false),
            ("bash\0train.sh", 0, 7, false),
            ("bash\0train-with-timeout.sh", 0, 9, false),
            ("bash\0/var/spool/slurmd/job5/slurm_script", 0, 7, true),
        ] {
            let read = |process: &str, file: &str| match (process, file) {
                ("7", "cmdline") => Some(command.to_owned()),
                ("7", _) => Some(format!("7 (a (b) c) S 1 7 7 {terminal} 9")),
                _ => Some(format!("9 (rushlight) R 7 {own_group} 7 {terminal} 9")),
            };
            assert_eq!(decide(0, &variable, &read), is_alone, "{command:?}");
        }
    }
}
