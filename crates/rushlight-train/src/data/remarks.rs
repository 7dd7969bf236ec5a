//! Tells of the rows that are not used as they stand, and refuses data that would lose too much.

use std::path::Path;

use rushlight::Result;

use super::store::Summary;
use super::tally::Tally;
use super::{Encoding, Source};
use crate::Event;
use crate::errors::invalid;

impl Summary {
    /// Refuses what the rows so far would lose, so that large data is refused at its start.
    pub(super) fn check(
        &self,
        source: &Source,
        encoding: Encoding,
        is_complete: bool,
    ) -> Result<()> {
        self.unused.check(self.read, is_complete, &source.reading)?;
        match (encoding, &self.cut) {
            (Encoding::Rows { seq, may_cut: false }, Tally { count: count @ 1.., first }) => {
                let (of, read) = (if is_complete { "of" } else { "of the first" }, self.read);
                Err(invalid(format_args!(
                    "{first}: the row is longer than the model's context of {seq} tokens, as are {count} {of} {read} rows; shorten them, or add --seq {seq} to cut them"
                )))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn report(
        &self,
        path: &Path,
        encoding: Encoding,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<()> {
        if let Some(unused) = self.unused.describe() {
            on_event(Event::Remark { path, remark: &format!("not using {unused}") });
        }
        let Encoding::Rows { seq, may_cut } = encoding else { return Ok(()) };
        let all = self.rows + self.unscored.count + self.alike.count + self.unlabelled.count;
        if self.unlabelled.count == all {
            return Err(invalid(format_args!(
                "no row of {} has a label; fill them in, or name the right column with --label-column",
                path.display()
            )));
        }
        let (nothing, advice) = if may_cut {
            (format!("have no answer of the assistant within {seq} tokens"), ", or raise --seq")
        } else {
            ("have no answer of the assistant to learn".to_owned(), "")
        };
        let (alike, more) = match self.cut.count {
            0 => ("have the same chosen and rejected answer".to_owned(), ""),
            _ => (
                format!("have the same chosen and rejected answer within {seq} tokens"),
                ", or raise --seq",
            ),
        };
        if self.rows == 0 && self.unscored.count == 0 {
            let (path, first) = (path.display(), &self.alike.first);
            return Err(invalid(format_args!(
                "all rows of {path} {alike} (the first: {first}); check the columns{more}"
            )));
        }
        if self.rows == 0 {
            let (path, first) = (path.display(), &self.unscored.first);
            return Err(invalid(format_args!(
                "all rows of {path} {nothing} (the first: {first}); check the roles{advice}"
            )));
        }
        if self.found_rendered > 0 {
            let remark = format!(
                "{} of {all} rows have been through a chat template, and are taken as they stand",
                self.found_rendered
            );
            on_event(Event::Remark { path, remark: &remark });
        }
        for (Tally { count, first }, what) in [
            (
                &self.cut,
                &*format!(
                    "are longer than --seq, or the model's context, and were cut to {seq} tokens"
                ),
            ),
            (&self.unscored, &format!("{nothing}, and were left out")),
            (&self.alike, &format!("{alike}, and were left out")),
            (&self.unanswered, "go on after their last answer, with messages that teach nothing"),
            (&self.empty, "have an empty text or message, and are used as they are"),
            (&self.unlabelled, "have no label, and were left out"),
        ] {
            if *count > 0 {
                log::warn!("{count} of {all} rows {what} (the first: {first})");
            }
        }
        Ok(())
    }
}
