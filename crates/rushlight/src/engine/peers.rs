//! Running a plan that has collectives.

use std::cell::Cell;
use std::hash::BuildHasher;
use std::sync::Arc;

use rushlight_ir as ir;
use rushlight_ir::library::{Collective, Pattern, Peers};
use rushlight_ir::streams::{Marker, Queue};
use rustc_hash::FxBuildHasher;

use super::Engine;
use super::capture::Walk;
use super::party::Party;
use crate::error::invalid;
use crate::sharding::{Carrier, Meeting};
use crate::sync::lock;
use crate::{DType, Error, Result, Tensor};

impl Engine {
    /// Refuses ranks whose selected plans differ in their collectives, which could mix up their data.
    pub(super) fn compare_plans(&mut self, party: &Party) -> Result<()> {
        if party.has_other_lines {
            return Err(invalid("a step cannot have collectives of two communicators"));
        }
        if party.is_comparison {
            return Ok(());
        }
        let Some(carrier) = party.line.carrier() else { return Ok(()) };
        let (number, _, program) = self.plans.selected_entry();
        let sequence = Vec::from_iter(program.plan().collectives());
        let signature = FxBuildHasher.hash_one((sequence, &party.variables));
        // Only a model's own code can come to use other weights on one rank than on another.
        let may_vary = carrier.is_checked() && !party.variables.is_empty();
        if !may_vary && lock(&party.line.agreed).contains(&signature) {
            return Ok(());
        }

        let own = Tensor::from_vec(vec![signature.cast_signed()], [1], carrier.device());
        let (ranks, dtype, line) = (party.ranks, DType::I64, party.line.clone());
        let op = Collective { pattern: Pattern::AllGather, ranks, count: 1, dtype: dtype.ir() };
        let all = Meeting { op, line, variable: None }.record(&own, &[ranks]);
        let mut capture = Walk::new(&[&all], &[]).capture(&[]);
        if let Some(party) = &mut capture.party {
            party.is_comparison = true;
        }
        self.run(capture, &[])?;
        let (download, mark) = (self.download(&all)?, self.health.mark());
        let (bytes, fault) = download.wait().map_err(|error| self.error(error))?;
        self.settle(mark, fault)?;
        let signatures = bytes.as_chunks::<8>().0;
        if let Some(other) = signatures.iter().position(|it| *it != signatures[0]) {
            return Err(invalid(format!(
                "ranks 0 and {other} disagree: their steps gather or sum other tensors, or in \
                 another order; all ranks must run the same steps on sharded weights"
            )));
        }
        lock(&party.line.agreed).insert(signature);
        assert!(self.plans.select_again(number), "one more plan does not push the latest out");
        Ok(())
    }
}

pub(super) struct RunPeers<'a> {
    carrier: &'a dyn Carrier,
    run: u64,
    /// The communicator's own error, of which a back end passes on only the words.
    pub failure: Cell<Option<Error>>,
}

impl<'a> RunPeers<'a> {
    /// Those of the run with this number. Planned ranks have none.
    pub fn of(party: &'a Party, run: u64) -> Option<RunPeers<'a>> {
        Some(RunPeers { carrier: party.line.carrier()?, run, failure: Cell::new(None) })
    }

    fn keep(&self, error: Error) -> ir::Error {
        let words = error.to_string();
        self.failure.set(Some(error));
        ir::Error::Failed(words)
    }
}

impl Peers for RunPeers<'_> {
    fn queue(&self) -> Option<&Queue> {
        self.carrier.queue()
    }

    fn exchange(&self, op: Collective, input: Vec<u8>) -> ir::Result<Vec<u8>> {
        self.carrier.exchange(op, input).map_err(|error| self.keep(error))
    }

    fn launch(
        &self,
        op: Collective,
        stream: usize,
        addresses: [u64; 2],
        mark: &dyn Fn() -> ir::Result<Arc<dyn Marker>>,
    ) -> ir::Result<()> {
        let device = self.carrier.device().info().id();
        let mark = || mark().map_err(|error| Error::from_backend(device, error));
        self.carrier.launch(op, (stream, addresses), self.run, &mark).map_err(|it| self.keep(it))
    }
}
