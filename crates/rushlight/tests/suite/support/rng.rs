//! Seeded choices and data, made on the host.

use rushlight_ir::random;

pub struct Rng {
    key: u64,
    draws: u64,
}

impl Rng {
    pub fn new(seed: u64, stream: u64) -> Rng {
        Rng { key: random::key(seed, stream, u64::MAX), draws: 0 }
    }

    pub fn between(&mut self, low: f32, high: f32) -> f32 {
        self.draws += 1;
        low + (high - low) * random::uniform(self.key, self.draws)
    }

    pub fn chance(&mut self, probability: f32) -> bool {
        self.between(0.0, 1.0) < probability
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (f64::from(self.between(0.0, 1.0)) * limit as f64) as usize
    }

    pub fn choose<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn permutation(&mut self, count: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..count).collect();
        (1..count).for_each(|last| order.swap(last, self.below(last + 1)));
        order
    }
}
