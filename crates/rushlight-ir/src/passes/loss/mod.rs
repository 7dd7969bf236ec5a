//! Fused linear cross-entropy: takes the loss and its gradient into the matmul that makes the logits.
//!
//! A logit's gradient is divided by a sum over its whole row, which no tile of the product has. But
//! a row's factor may as well be applied to the narrow side of the two products that take the
//! gradient back. So the matmul leaves the gradient *unscaled*, and no pass goes over it:
//!
//! ```text
//! logits = x wᵀ                      loss, e, f = cross_entropy(x wᵀ)
//! loss, g = kernel(logits)   →
//! dx = g w                           dx = f * (e w)
//! dw = gᵀ x                          dw = eᵀ (f * x)
//! ```
//!
//! The loss and the gradient may also be two kernels, or come from two products where the head is
//! recomputed. All of those give the same bits. A product whose logits have any other reader stays as
//! it is, and rounds otherwise.

mod formula;
mod remains;
mod scaling;

use std::collections::BTreeMap;

use self::formula::Formula;
use self::scaling::Reader;
use super::emit::Entry;
use super::footprint::{Footprint, users_of_temporaries};
use crate::Target;
use crate::plan::{Action, FusedLoss, FusedMatmul, Matmul, Place, Region, Step};

/// What takes the place of the step at each position.
type Replacements = BTreeMap<usize, Vec<Action>>;

/// `Region::Arena(i)` stands for a temporary of `temporaries[i]` bytes.
pub(super) fn fuse(entries: &mut Vec<Entry>, temporaries: &mut Vec<usize>, target: &dyn Target) {
    // A kernel may hold the loss of one product and the gradient of its recomputed twin.
    while fuse_one_in_each_kernel(entries, temporaries, target) {}
}

/// Returns whether anything has changed.
fn fuse_one_in_each_kernel(
    entries: &mut Vec<Entry>,
    temporaries: &mut Vec<usize>,
    target: &dyn Target,
) -> bool {
    let users = users_of_temporaries(entries, temporaries.len());
    let mut replacements = Replacements::new();
    for first in 0..entries.len() {
        let Some(head) = Head::at(entries, first, &users) else { continue };
        let somewhere = Place { region: Region::Arena(temporaries.len()), offset: 0 };
        let is_free = head.positions().all(|position| !replacements.contains_key(&position));
        if is_free && target.fuses_loss(&head.fused([somewhere; 3])) {
            replacements.extend(head.rewritten(temporaries));
            let (kernel, origins) = (head.kernels[0].0, entries[first].1.clone());
            entries[kernel].1.extend(origins);
        }
    }
    let has_changed = !replacements.is_empty();
    for (position, actions) in replacements.into_iter().rev() {
        let (Step { source, .. }, origins) = entries[position].clone();
        let steps = actions.into_iter().map(|action| (Step::new(action, source), origins.clone()));
        entries.splice(position..=position, steps);
    }
    has_changed
}

/// A new temporary.
fn temporary(temporaries: &mut Vec<usize>, bytes: usize) -> Place {
    temporaries.push(bytes);
    Place { region: Region::Arena(temporaries.len() - 1), offset: 0 }
}

/// A product that only cross-entropy reads, and all that reads its gradient, each with its position.
struct Head {
    product: (usize, Matmul),
    kernels: Vec<(usize, Formula)>,
    readers: Vec<(usize, Reader)>,
}

impl Head {
    fn at(entries: &[Entry], first: usize, users: &[Vec<usize>]) -> Option<Head> {
        let action = |position: usize| &entries[position].0.action;
        // The steps that read what `writer` alone has left there, if each has one operand for it.
        let users_after = |writer: usize, place: Place| {
            let Place { region: Region::Arena(temporary), offset: 0 } = place else { return None };
            let all = &users[temporary];
            let readers = all.strip_prefix(&[writer])?;
            (!readers.is_empty() && all.is_sorted_by(|a, b| a < b)).then_some(readers)
        };
        let Action::Matmul(matmul @ Matmul { batch: 1, bias: None, addend: None, .. }) =
            action(first)
        else {
            return None;
        };
        let mut kernels = Vec::new();
        for &position in users_after(first, matmul.output.place)? {
            kernels.push((position, Formula::of(action(position), matmul)?));
        }

        let (mut readers, mut gradients) = (Vec::new(), 0);
        for (position, formula) in &kernels {
            let Some(gradient) = formula.gradient() else { continue };
            gradients += 1;
            for &reader in users_after(*position, gradient.place)? {
                readers.push((reader, Reader::of(action(reader), gradient, [matmul.m, matmul.n])?));
            }
        }

        // The product is put off until the first kernel, and the labels are read only there.
        let stays_valid = |read: &Action, from: usize, to: usize| {
            let read = Footprint::of(read);
            (from + 1..to).all(|it| !read.conflicts(&Footprint::of(action(it))))
        };
        let (start, leader) = &kernels[0];
        let labels = leader.labels(FusedMatmul::NOWHERE);
        let is_one_loss = kernels.iter().all(|(position, formula)| {
            formula.labels(FusedMatmul::NOWHERE) == labels
                && stays_valid(&labels.clone().into_action(), *start, *position)
        });
        let suits = gradients <= 1 && is_one_loss && stays_valid(action(first), first, *start);
        suits.then(|| Head { product: (first, matmul.clone()), kernels, readers })
    }

    fn positions(&self) -> impl Iterator<Item = usize> {
        let later = self.kernels.iter().map(|it| it.0).chain(self.readers.iter().map(|it| it.0));
        [self.product.0].into_iter().chain(later)
    }

    fn fused(&self, [labels, losses, row_factors]: [Place; 3]) -> FusedLoss {
        let mut matmul = self.product.1.clone();
        matmul.output.place = FusedMatmul::NOWHERE;
        if let Some(gradient) = self.kernels.iter().find_map(|(_, formula)| formula.gradient()) {
            matmul.output = gradient;
        }
        FusedLoss { matmul, labels, losses, row_factors }
    }

    fn rewritten(&self, temporaries: &mut Vec<usize>) -> Replacements {
        let column_bytes = self.product.1.m * size_of::<f32>();
        let [labels, losses, factors, weighted_factors] =
            [(); 4].map(|()| temporary(temporaries, column_bytes));
        let mut replacements = Replacements::from([(self.product.0, Vec::new())]);
        let fused = Action::FusedLoss(Box::new(self.fused([labels, losses, factors])));
        let mut actions = vec![self.kernels[0].1.labels(labels).into_action(), fused];
        for (position, formula) in &self.kernels {
            actions.push(formula.rest([losses, factors], weighted_factors).into_action());
            replacements.insert(*position, std::mem::take(&mut actions));
        }
        for (position, reader) in &self.readers {
            replacements.insert(*position, reader.scaled_by(weighted_factors, temporaries).into());
        }
        replacements
    }
}
