//! The settings of the tasks that learn from another model's scores.

use std::path::PathBuf;

use clap::Args;
use rushlight::Result;
use serde::{Deserialize, Serialize};

use super::Bits;
use crate::Task;
use crate::errors::invalid;
use crate::parse::non_negative;

/// What a model is held to: its reference, or a teacher.
#[derive(Args, Clone, Debug, Default, Deserialize, Serialize)]
#[command(next_help_heading = "Preferences, rewards and teachers")]
#[serde(default)]
#[non_exhaustive]
pub struct Guidance {
    /// How closely the model keeps to the one that its run started from [default: 0.1 for dpo and kto, and 0 for grpo]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    pub beta: Option<f64>,
    /// A model with the same tokens, whose predictions are to be matched (--task distill).
    #[arg(long, value_name = "MODEL")]
    pub teacher: Option<PathBuf>,
    /// Hold the teacher's linear layers in NF4.
    #[arg(long, value_enum, value_name = "BITS")]
    pub teacher_bits: Option<Bits>,
}

impl Guidance {
    /// With the default of `task`, if that has a use for one.
    pub(crate) fn beta(&self, task: Task) -> Option<f64> {
        match task {
            Task::Dpo | Task::Kto => Some(self.beta.unwrap_or(0.1)),
            Task::Grpo => Some(self.beta.unwrap_or(0.0)),
            _ => None,
        }
    }

    /// The task that was `asked` for, or distillation if there is a teacher for it.
    pub(crate) fn task(&self, asked: Option<Task>) -> Option<Task> {
        let is_plain = matches!(asked, None | Some(Task::Text | Task::Chat | Task::Completion));
        if is_plain && self.teacher.is_some() { Some(Task::Distill) } else { asked }
    }

    /// Refuses what `task` lacks, or would pass over.
    pub(crate) fn check(&self, task: Task) -> Result<()> {
        let problem = match (self.beta, self.beta(task)) {
            (Some(_), None) => format!("--beta is for dpo, kto and grpo, and the task is {task}"),
            (Some(beta), _) if !(0.0..f64::INFINITY).contains(&beta) => {
                format!("beta is {beta}, but must be 0 or more")
            }
            (Some(0.0), _) if task != Task::Grpo => {
                format!("--task {task} learns nothing at a --beta of 0")
            }
            _ if task == Task::Distill && self.teacher.is_none() => {
                "--task distill needs a --teacher".into()
            }
            _ if task != Task::Distill && self.teacher.is_some() => {
                format!("--teacher is for distillation, and the task is {task}")
            }
            _ if self.teacher_bits.is_some() && self.teacher.is_none() => {
                "--teacher-bits needs a --teacher".into()
            }
            _ => return Ok(()),
        };
        Err(invalid(problem))
    }
}
