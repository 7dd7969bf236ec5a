//! Which rows each step trains on.

use rushlight_models::random::random;

/// The data's order. A step's rows depend only on the seed and the step's number, so that
/// number is the whole position in the data.
pub(crate) struct Order {
    seed: Option<u64>,
    per_step: usize,
    epoch: Option<usize>,
    rows: Vec<usize>,
}

impl Order {
    pub fn of(count: usize, rows: usize, settings: &crate::TrainSettings) -> Self {
        Self::new(count, rows, (!settings.shaping.no_shuffle).then_some(settings.shaping.seed()))
    }

    /// Without a seed, every epoch is in the data's own order.
    pub fn new(count: usize, per_step: usize, seed: Option<u64>) -> Self {
        Self { seed, per_step, epoch: None, rows: (0..count).collect() }
    }

    pub fn steps_per_epoch(&self) -> usize {
        self.rows.len().div_ceil(self.per_step)
    }

    /// The rows of `step`, counted from 0. An epoch's last step may have fewer.
    pub fn rows(&mut self, step: usize) -> &[usize] {
        let (epoch, within) = (step / self.steps_per_epoch(), step % self.steps_per_epoch());
        if let Some(seed) = self.seed
            && self.epoch.replace(epoch) != Some(epoch)
        {
            let key = random(seed, epoch as u64);
            self.rows.sort_by_cached_key(|&row| random(key, row as u64));
        }
        let rest = &self.rows[within * self.per_step..];
        &rest[..self.per_step.min(rest.len())]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn epoch(order: &mut Order, epoch: usize) -> Vec<usize> {
        (4 * epoch..4 * epoch + 4).flat_map(|step| order.rows(step).to_vec()).collect()
    }

    #[test]
    fn each_epoch_visits_every_row_once_in_an_order_of_its_own() {
        let mut order = Order::new(10, 3, Some(7));
        let (first, mut second) = (epoch(&mut order, 0), epoch(&mut order, 1));
        assert_ne!(first, second);
        assert_ne!(first, epoch(&mut Order::new(10, 3, Some(8)), 0));
        second.sort_unstable();
        assert_eq!(second, epoch(&mut Order::new(10, 3, None), 1));
        assert_eq!(second, (0..10).collect::<Vec<_>>());
    }

    #[test]
    fn an_epoch_does_not_depend_on_those_before_it() {
        let mut walked = Order::new(10, 3, Some(7));
        let epochs = [0, 1, 2].map(|number| epoch(&mut walked, number));
        assert_eq!(epochs[2], epoch(&mut Order::new(10, 3, Some(7)), 2));
    }
}
