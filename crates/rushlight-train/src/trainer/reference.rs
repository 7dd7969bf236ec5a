//! Has the starting weights score the answers of a run on preferences, so that it needs no copy of them.
//!
//! Every start of a run holds those weights until it loads a checkpoint, so scores that are lost can be
//! made again.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use rushlight::Result;
use serde_json::json;

use super::stored::{Stage, StoredRun};
use super::vigil::Vigil;
use super::{Job, divergence};
use crate::Event;
use crate::objectives::Preferences;
use crate::run_folder::RunFolder;
use crate::settings::Stepping;
use crate::task::Set;

const TIME_BETWEEN_KEEPS: Duration = Duration::from_secs(120);

/// Rows that the reference is to score.
struct Wanted {
    data: Preferences,
    rows: Vec<usize>,
    /// Whether a training step compares them, and not an evaluation.
    are_trained_on: bool,
}

impl Job<'_> {
    /// Completes the scores from the run's folder, and keeps them there. It breaks off at an interrupt.
    /// All ranks call this together, before a checkpoint is loaded.
    pub(super) fn score_for_reference(
        &self,
        folder: Option<&RunFolder>,
        stored: Option<&StoredRun>,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<ControlFlow<()>> {
        let Some(data) = self.training.rows.preferences() else {
            return Ok(ControlFlow::Continue(()));
        };
        let (description, in_folder) = (self.describe(), || folder.expect("rank 0 has the folder"));
        let scorer = json!([description.start, description.dtype, self.settings.shaping.seed()]);
        *data.reference.scores() = self.ranks.on_first(|| in_folder().reference_scores(&scorer))?;
        let wanted = self.unscored(data);
        let total = wanted.iter().map(|it| it.rows.len()).sum();
        if total == 0 {
            return Ok(ControlFlow::Continue(()));
        }
        // A resume that will be refused must not cost the run its scores, nor the user the wait.
        if let Some(run) = stored.filter(|run| run.stage != Stage::Started) {
            self.differences_from(&run.description)?.check(Path::new(&run.file))?;
        }
        let (device, mut before, mut flow) = (self.model.device(), 0, ControlFlow::Continue(()));
        let keep = || match folder {
            Some(folder) => folder.keep_reference_scores(&scorer, &data.reference.scores()),
            None => Ok(()),
        };
        device.set_tuning(false);
        on_event(Event::Scoring { done: 0, total });
        for wanted in wanted.iter().filter(|it| !it.rows.is_empty()) {
            let mut report = |done| on_event(Event::Scoring { done: before + done, total });
            flow = self.score(wanted, &mut report, &keep)?;
            if flow.is_break() {
                break;
            }
            before += wanted.rows.len();
        }
        device.set_tuning(true);
        self.ranks.on_first(keep)?;
        Ok(flow)
    }

    /// Only what the run will come to, so that a short run on much data starts at once.
    fn unscored(&self, data: &Preferences) -> Vec<Wanted> {
        let of_set = |set: &Set, rows: &mut dyn Iterator<Item = usize>, are_trained_on| {
            let data = set.rows.preferences().expect("both sets are of one objective");
            let rows = data.unscored(rows.map(|row| set.rows.in_all(row)));
            Wanted { data: data.for_reference(), rows, are_trained_on }
        };
        let (training, mut order) = (&self.training, self.order());
        let mut wanted = Vec::from_iter(
            self.validation.iter().map(|set| of_set(set, &mut (0..set.count()), false)),
        );
        let in_first_epoch = self.recipe.steps.min(self.recipe.steps_in_epoch);
        let rows = (0..in_first_epoch).flat_map(|step| order.rows(step).to_vec());
        wanted.push(of_set(training, &mut rows.chain(divergence::sample(training.count())), true));
        if data.crosses() {
            let of_step = |step| {
                Vec::from_iter(order.rows(step).iter().map(|&row| training.rows.in_all(row)))
            };
            let steps = Vec::from_iter((0..self.recipe.steps).map(of_step));
            let data = data.for_reference().crossed(steps.iter().map(Vec::as_slice));
            let rows = data.unscored(0..steps.iter().map(Vec::len).sum());
            wanted.push(Wanted { data, rows, are_trained_on: true });
        }
        wanted
    }

    fn score(
        &self,
        wanted: &Wanted,
        report: &mut dyn FnMut(usize),
        keep: &dyn Fn() -> Result<()>,
    ) -> Result<ControlFlow<()>> {
        let mut kept_at = Instant::now();
        let (set, mut flow) =
            (self.training.with_all(wanted.data.clone()), ControlFlow::Continue(()));
        let mut stepping = Stepping::of(self.settings, self.dtype);
        stepping.is_fp8 &= wanted.are_trained_on;
        // Scores that are subtracted should be rounded alike.
        stepping.in_precision(|| {
            self.score_in_rounds(&set, &wanted.rows, report, |rows, scores| {
                for (&row, outputs) in rows.iter().zip(&scores.outputs) {
                    wanted.data.keep_scores(row, outputs)?;
                }
                if kept_at.elapsed() > TIME_BETWEEN_KEEPS {
                    keep()?;
                    kept_at = Instant::now();
                }
                if Vigil::start(self.ranks, &self.settings.interrupt)?.finish()? {
                    flow = ControlFlow::Break(());
                }
                Ok(flow)
            })
        })?;
        Ok(flow)
    }
}
