//! How the run that resumes differs from the one that saved.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

use crate::Result;
use crate::error::invalid;

/// What [`Checkpoints::resume_with`](super::Checkpoints::resume_with) refuses, and what it warns of.
/// Objects are compared field by field, and each field that differs is named.
#[derive(Clone, Debug, Default)]
pub struct Differences {
    conflicts: Vec<String>,
    changes: Vec<String>,
}

impl Differences {
    /// Compares something that must stay the same, or else it is another run.
    pub fn refuse(&mut self, name: &str, saved: &Value, now: &Value) {
        compare(name, saved, now, &mut self.conflicts);
    }

    /// Compares something whose change only keeps the run from giving the same bits.
    pub fn tolerate(&mut self, name: &str, saved: &Value, now: &Value) {
        compare(name, saved, now, &mut self.changes);
    }

    /// The changes that are tolerated, or an error that names the others and the run's `file`.
    pub fn check(self, file: &Path) -> Result<Vec<String>> {
        if self.conflicts.is_empty() {
            return Ok(self.changes);
        }
        Err(invalid(format!(
            "{} is of another run; restore what differs, or use another folder:\n  {}",
            file.display(),
            self.conflicts.join("\n  ")
        )))
    }
}

/// Recursion is bounded here by the depth at which `serde_json` stops parsing `saved`.
fn compare(name: &str, saved: &Value, now: &Value, found: &mut Vec<String>) {
    if let (Some(saved_fields), Some(fields)) = (saved.as_object(), now.as_object()) {
        for key in saved_fields.keys().chain(fields.keys()).collect::<BTreeSet<_>>() {
            compare(&format!("{name}.{key}"), &saved[key], &now[key], found);
        }
    } else if saved != now {
        found.push(format!("{name} was {saved} and is now {now}"));
    }
}
