//! Keeps ranks in touch while each works alone for longer than the timeout, and has them stop together.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use rushlight::comm::ReduceOp;
use rushlight::{Result, Tensor};

use super::ranks::{HEARTBEAT, Ranks};

/// All ranks attend every meeting, so all learn the same from them.
pub(super) struct Vigil<'a> {
    ranks: Ranks<'a>,
    interrupt: &'a Arc<AtomicBool>,
    last_meeting: Instant,
    is_interrupted: bool,
}

impl<'a> Vigil<'a> {
    /// All ranks call this together.
    pub fn start(ranks: Ranks<'a>, interrupt: &'a Arc<AtomicBool>) -> Result<Self> {
        // After a signal, a rank that is reading long prompts would be taken for stuck.
        if let Some(comm) = ranks.0 {
            comm.set_interrupt(None);
        }
        let mut vigil =
            Self { ranks, interrupt, last_meeting: Instant::now(), is_interrupted: false };
        vigil.meet(true)?;
        Ok(vigil)
    }

    /// Whether any rank is. A rank that is at work asks this often.
    pub fn is_interrupted(&mut self) -> Result<bool> {
        if self.ranks.0.is_none() || self.last_meeting.elapsed() >= HEARTBEAT {
            self.meet(true)?;
        }
        Ok(self.is_interrupted)
    }

    /// Waits until all ranks have ended their work, and says whether any was interrupted.
    pub fn finish(mut self) -> Result<bool> {
        while self.meet(false)? {}
        if let Some(comm) = self.ranks.0 {
            comm.set_interrupt(Some(self.interrupt.clone()));
        }
        Ok(self.is_interrupted)
    }

    /// Says whether any rank is still busy.
    fn meet(&mut self, is_busy: bool) -> Result<bool> {
        let mut flags = [is_busy, self.interrupt.load(Ordering::Relaxed)].map(f32::from).to_vec();
        if let Some(comm) = self.ranks.0 {
            let own = Tensor::from_vec(flags, [2], comm.device());
            flags = comm.all_reduce(&own, ReduceOp::Sum)?.wait()?.to_vec()?;
            self.last_meeting = Instant::now();
        }
        self.is_interrupted |= flags[1] > 0.0;
        Ok(flags[0] > 0.0)
    }
}
