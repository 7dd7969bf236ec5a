//! Makes one entry of each stack of experts, and of each of its factors, from the forms that files have.

use std::collections::BTreeMap;
use std::sync::Arc;

use rushlight::{BlockScales, FourBit, Result};
use safetensors::Dtype;

use super::Shard;
use super::read::Weights;
use super::stored::{Form, Stored};
use crate::errors::invalid;
use crate::formats::expert_names::{is_stack, parts_of, stack_that_starts_with};
use crate::layers::ExpertSettings;

impl Weights {
    pub(super) fn gather_experts(&mut self) -> Result<()> {
        if self.map.experts.is_none() {
            return Ok(());
        }
        for key in Vec::from_iter(self.tensors.keys().cloned()) {
            if let Some(stack) = stack_that_starts_with(&key) {
                self.has_experts_apart = true;
                let stored = join(&mut self.tensors, &stack)?;
                self.add_stack(stack, stored)?;
            } else if let Some(name) =
                key.strip_suffix("_blocks").filter(|it| is_stack(&format!("{it}.weight")))
            {
                let mut stored = with_exponents(&mut self.tensors, name)?;
                let stack = format!("{name}.weight");
                stored.info.shape = self.map.stored_shape(&stack, &stored.info.shape);
                self.add_stack(stack, stored)?;
            }
        }
        Ok(())
    }

    fn add_stack(&mut self, key: String, stored: Stored) -> Result<()> {
        match self.tensors.insert(key, stored) {
            Some(Stored { name, shard, .. }) => Err(invalid(
                &shard.path,
                format_args!("{name} is stored in two forms; save the model again"),
            )),
            None => Ok(()),
        }
    }

    /// Gives an entry of `peft`'s file its name and shape in the model, if it is a factor on experts.
    ///
    /// `peft` has `A` as `[experts × rank, inputs]`, and `B` as `[outputs, rank × experts]`.
    pub(super) fn take_as_own_factor(&self, stored: &mut Stored, shard: &Shard) {
        let Some((start, factor)) = stored.name.rsplit_once("lora_") else { return };
        let module = start.trim_end_matches("base_layer.");
        if !module.ends_with(".experts.") {
            return;
        }
        let down = format!("{module}down_proj.weight");
        let Some(Stored { info, .. }) = self.get(&down) else { return };
        let [count, outputs, inputs] = self.map.stored_shape(&down, &info.shape)[..] else {
            return;
        };
        // Nothing else says which stack the pair is for. The two never have the same shape.
        let size = |factor: &str, axis: usize| {
            let end = format!("{start}lora_{factor}.weight");
            shard.tensors.iter().find(|(name, _)| name.ends_with(&end))?.1.shape.get(axis).copied()
        };
        let is_down = [size("B", 0), size("A", 1)] == [Some(outputs), Some(inputs)];
        let name =
            format!("{module}{}.lora_{factor}", if is_down { "down_proj" } else { "gate_up_proj" });
        match (factor, &stored.info.shape[..]) {
            ("A.weight", &[rows, inputs]) if count > 0 && rows % count == 0 => {
                stored.info.shape = vec![count, rows / count, inputs]
            }
            ("B.weight", &[outputs, cols]) if count > 0 && cols % count == 0 => {
                (stored.info.shape, stored.form) =
                    (vec![count, outputs, cols / count], Form::ExpertsLast);
            }
            _ => {}
        }
        stored.name = name;
    }
}

/// Takes the matrices of `stack` out of `tensors`. Its first is among them.
fn join(tensors: &mut BTreeMap<String, Stored>, stack: &str) -> Result<Stored> {
    let of_first = parts_of(stack, 1);
    let first = tensors[&of_first[0]].clone();
    let count = last_expert(tensors, &of_first[0]) + 1;
    let take = |key: String| {
        let fits = |it: &Stored| {
            (&it.info.shape, it.dtype(), it.is_packed())
                == (&first.info.shape, first.dtype(), first.is_packed())
                && it.info.shape.len() == 2
        };
        tensors.remove(&key).filter(fits).ok_or_else(|| {
            invalid(
                &first.shard.path,
                format_args!("{key} is missing, or has another shape or type than {}", first.name),
            )
        })
    };
    let parts = parts_of(stack, count).into_iter().map(take).collect::<Result<_>>()?;
    let mut stored = Stored { form: Form::Joined(parts), ..first };
    let rows = stored.info.shape[0].saturating_mul(of_first.len());
    stored.info.shape = vec![count, rows, stored.info.shape[1]];
    Ok(stored)
}

/// The highest number of an expert that has the matrix whose key in expert 0 is `first`. It looks past
/// gaps, so that an expert that is missing is named.
fn last_expert(tensors: &BTreeMap<String, Stored>, first: &str) -> usize {
    let (module, matrix) = first.rsplit_once("experts.0").expect("it is a matrix of expert 0");
    let start = format!("{module}experts.");
    let within = tensors.range(start.clone()..).map_while(|(key, _)| key.strip_prefix(&start));
    let numbers = within.filter_map(|rest| rest.strip_suffix(matrix)?.parse::<usize>().ok());
    numbers.filter(|&number| number < ExpertSettings::MOST).max().unwrap_or(0)
}

/// Takes the two entries of the stack `name` in MXFP4 out of `tensors`.
fn with_exponents(tensors: &mut BTreeMap<String, Stored>, name: &str) -> Result<Stored> {
    let [codes, exponents] =
        ["blocks", "scales"].map(|part| tensors.remove(&format!("{name}_{part}")));
    let mut codes = codes.expect("it was found by that name");
    let fits = |exponents: &Stored| {
        [&codes, exponents].iter().all(|it| it.info.dtype == Dtype::U8)
            && exponents.info.shape.len() == 3
            && codes.info.shape == [&exponents.info.shape[..], &[FourBit::MXFP4_BLOCK / 2]].concat()
    };
    let Some(exponents) = exponents.filter(fits) else {
        let problem =
            format_args!("{} and its scales are not in MXFP4; save the model again", codes.name);
        return Err(invalid(&codes.shard.path, problem));
    };
    codes.info.shape.pop();
    codes.info.shape[2] = codes.info.shape[2].saturating_mul(FourBit::MXFP4_BLOCK);
    Ok(Stored { form: Form::Mxfp4(Arc::new(exponents)), ..codes })
}

/// The stack of matrices in four bits, whose scales are no longer nested.
pub(super) fn stacked(stack: &Stored, all: Vec<FourBit>) -> Result<FourBit> {
    let FourBit { dtype, book, block, .. } = all[0];
    let (mut codes, mut every_scale) = (Vec::new(), Vec::new());
    for part in all {
        if (part.dtype, part.book, part.block) != (dtype, book, block)
            || 2 * part.codes.len() % block != 0
        {
            let problem = format_args!(
                "{} and the other experts do not have whole blocks of one kind",
                stack.name
            );
            return Err(invalid(&stack.shard.path, problem));
        }
        codes.extend(part.codes);
        match part.scales {
            BlockScales::Plain(scales) => every_scale.extend(scales),
            BlockScales::Nested { codes, book, group, scales, offset } => {
                let scale = |(block, &code): (usize, &u8)| {
                    book[usize::from(code)] * scales[block / group] + offset
                };
                every_scale.extend(codes.iter().enumerate().map(scale));
            }
        }
    }
    Ok(FourBit {
        shape: stack.info.shape.clone(),
        dtype,
        codes,
        book,
        block,
        scales: BlockScales::Plain(every_scale),
    })
}
