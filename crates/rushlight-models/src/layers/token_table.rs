//! A language model's embedding and head, of which a few rows can be trained while the rest is frozen.

use std::sync::OnceLock;

use rushlight::nn::{Buffer, Embedding, Linear, Module, Visitor};
use rushlight::{DType, Device, Parameter, Result, Tensor, custom_gradient, sharded};

use super::detach_padding;

/// What `peft` calls the trained rows within their table's module. They are values, not changes.
pub(crate) const ROWS: &str = "token_adapter.trainable_tokens_delta";
/// Products are fastest when their sizes are multiples of this.
const ALIGNMENT: usize = 8;

/// How many times faster than the adapters a row of this `width` learns: its parameter holds it
/// divided by this. A step moves a token's logit in proportion to the width, and at LoRA's usual
/// rate a narrow model would need hundreds of steps. A power of two scales exactly.
pub(crate) fn pace(width: usize) -> f64 {
    (4096 / width.next_power_of_two()).clamp(1, 8) as f64
}

/// An [`Embedding`] or an output [`Linear`], whose weight has a row for each token. With LoRA, the rows
/// of tokens that the model has never seen can be trained while the rest is frozen.
pub struct TokenTable<L> {
    layer: L,
    trained: OnceLock<TrainedRows>,
}

impl<L> From<L> for TokenTable<L> {
    fn from(layer: L) -> Self {
        Self { layer, trained: OnceLock::new() }
    }
}

impl<L: Module> Module for TokenTable<L> {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.layer.visit(visitor);
        if let Some(trained) = self.trained.get() {
            visitor.field("token_adapter", trained);
        }
    }
}

impl TokenTable<Embedding> {
    /// The f32 vectors of `ids`. As in PyTorch, that of the `padding` id gets no gradient from here.
    pub fn embed(&self, ids: &Tensor, padding: Option<i64>) -> Tensor {
        let mut vectors = self.layer.forward(ids).to(DType::F32);
        if let Some(trained) = self.trained.get() {
            let one_hot = trained.one_hot(&ids.embedding(&trained.slots().unsqueeze(1)));
            vectors = vectors + one_hot.matmul(&trained.changes(self.layer.weight()));
        }
        detach_padding(vectors, ids, padding)
    }

    /// The logits of a head that is tied to this table.
    pub(crate) fn logits(&self, states: &Tensor) -> Tensor {
        self.table().with_trained_rows(states.linear(&self.layer.weight().tensor(), None), states)
    }

    pub(crate) fn table(&self) -> Table<'_> {
        Table { weight: self.layer.weight(), trained: &self.trained }
    }
}

impl TokenTable<Linear> {
    pub(crate) fn logits(&self, states: &Tensor) -> Tensor {
        self.table().with_trained_rows(self.layer.forward(states), states)
    }

    pub(crate) fn table(&self) -> Table<'_> {
        Table { weight: self.layer.weight(), trained: &self.trained }
    }
}

/// Either table.
pub(crate) struct Table<'a> {
    pub weight: &'a Parameter,
    trained: &'a OnceLock<TrainedRows>,
}

/// Some rows of a table.
pub(crate) struct Rows {
    /// Distinct, and within the table.
    pub ids: Vec<u32>,
    /// In f32, a row for each id.
    pub values: Tensor,
}

impl Table<'_> {
    fn with_trained_rows(&self, logits: Tensor, states: &Tensor) -> Tensor {
        let Some(trained) = self.trained.get() else { return logits };
        trained.add_to(&logits, &states.linear(&trained.changes(self.weight), None))
    }

    pub fn rows(&self, ids: Vec<u32>) -> Rows {
        let values = id_tensor(&ids, &self.weight.device()).embedding(&self.weight.tensor());
        Rows { ids, values: values.detach().to(DType::F32) }
    }

    /// Has `rows` take the place of the table's own, as a parameter.
    pub fn train(&self, rows: Rows) -> Result<()> {
        let trained = TrainedRows {
            scaled: sharded(None, || Parameter::new(&(&rows.values / pace(rows.values.size(1)))))?,
            places: Buffer::non_persistent(&id_tensor(&rows.ids, rows.values.device()))?,
            slots: Buffer::non_persistent(&rows.slots(self.weight.shape()[0]))?,
            ids: rows.ids,
        };
        assert!(self.trained.set(trained).is_ok(), "a table's rows are chosen once");
        self.weight.device().flush()
    }

    pub fn trained_rows(&self) -> Option<Rows> {
        let trained = self.trained.get()?;
        Some(Rows { ids: trained.ids.clone(), values: trained.values().detach().to(DType::F32) })
    }
}

impl Rows {
    /// `table` with these rows in the place of its own.
    pub fn placed_in(&self, table: &Tensor) -> Tensor {
        let slots = self.slots(table.size(0));
        let is_replaced = slots.lt(self.ids.len());
        let values = is_replaced.select(&slots, 0).embedding(&self.values.to(table.dtype()));
        is_replaced.unsqueeze(1).select(&values, table)
    }

    /// For each token, its place among the ids, or else their number.
    fn slots(&self, vocabulary: usize) -> Tensor {
        let mut slots = vec![self.ids.len() as i64; vocabulary];
        for (slot, &id) in (0..).zip(&self.ids) {
            slots[id as usize] = slot;
        }
        Tensor::from_vec(slots, [vocabulary], self.values.device())
    }
}

fn id_tensor(ids: &[u32], device: &Device) -> Tensor {
    Tensor::from_vec(ids.iter().map(|&id| i64::from(id)).collect(), [ids.len()], device)
}

/// The layer computes with its frozen table, and adds the effect of how these rows differ from it.
/// So the table is never copied and gets no gradient.
#[derive(Module)]
struct TrainedRows {
    /// Divided by their [`pace`].
    #[module(rename = "trainable_tokens_delta")]
    scaled: Parameter,
    #[module(skip)]
    ids: Vec<u32>,
    /// The same ids, on the device.
    places: Buffer,
    /// As [`Rows::slots`].
    slots: Buffer,
}

impl TrainedRows {
    fn values(&self) -> Tensor {
        self.scaled.tensor() * pace(self.scaled.shape()[1])
    }

    fn slots(&self) -> Tensor {
        self.slots.tensor()
    }

    /// Includes the slot of all other tokens.
    fn slot_count(&self) -> usize {
        (self.ids.len() + 1).next_multiple_of(ALIGNMENT)
    }

    /// For each slot, what is added to its token's row of `table`.
    fn changes(&self, table: &Parameter) -> Tensor {
        let values = self.values();
        let changes = &values - self.places.tensor().embedding(&table.tensor()).to(values.dtype());
        let shape = [self.slot_count() - self.ids.len(), values.size(1)];
        Tensor::cat(&[changes, Tensor::zeros(shape, values.dtype(), values.device())], 0)
    }

    /// Maps slots `[.., 1]` to `[.., slot_count]`.
    fn one_hot(&self, slots: &Tensor) -> Tensor {
        slots.eq(Tensor::arange(self.slot_count(), slots.device())).to(self.scaled.dtype())
    }

    /// Adds to each token's logit the entry of `changes` for its slot.
    ///
    /// A gather's own gradient would need all logits at once. As a product, it lets the compiler
    /// take them a few rows at a time.
    fn add_to(&self, logits: &Tensor, changes: &Tensor) -> Tensor {
        let one_hot = self.one_hot(&self.slots().unsqueeze(1));
        custom_gradient(
            [logits, changes],
            |[logits, changes]| logits + changes.index_select(-1, &self.slots()),
            move |_, _, gradient| {
                [Some(gradient.clone()), Some(gradient.matmul(&one_hot.to(gradient.dtype())))]
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use rushlight::nn::Lora;
    use rushlight::optim::AdamW;
    use rushlight::testing::{PlanReport, dry_run, last_plan};
    use rushlight::{autocast, autocast_fp8};

    use super::*;
    use crate::{CausalLm, ModelConfig};

    fn planned(dtype: DType, is_fp8: bool, rows: u32) -> Result<(PlanReport, u64)> {
        let device = dry_run();
        let config = ModelConfig::preset("smollm2-135m")?.lora(Lora::new(8)).weights_dtype(dtype);
        let model = CausalLm::new(&config, &device)?;
        if rows > 0 {
            for table in model.tables() {
                table.train(table.rows((0..rows).collect()))?;
            }
        }
        let mut optimizer = AdamW::new(&model)?.clip(1.0);
        let ids = device.step(|| Tensor::zeros([32, 1024], DType::I64, &device))?;
        device.step(|| {
            let forward = || model.forward(&ids).cross_entropy(&ids);
            let loss = if is_fp8 { autocast_fp8(forward) } else { autocast(dtype, forward) };
            optimizer.step(loss.backward())
        })?;
        Ok((last_plan(&device), device.stats().peak_bytes()))
    }

    #[test]
    fn trained_rows_leave_the_logits_in_chunks_and_the_table_alone() -> Result<()> {
        for (dtype, is_fp8) in [(DType::BF16, false), (DType::BF16, true), (DType::F32, false)] {
            let (plain, plain_peak) = planned(dtype, is_fp8, 0)?;
            for rows in [2, 16] {
                let (plan, peak) = planned(dtype, is_fp8, rows)?;
                assert_eq!((plan.state_copies, plan.index_adds), (0, 0));
                assert_eq!(plan.fallbacks, plain.fallbacks);
                assert!(plan.kernels <= plain.kernels + 20, "{} kernels", plan.kernels);
                let table = 49_152 * 576 * dtype.size() as u64;
                assert!(peak < plain_peak + table, "{peak} bytes, and {plain_peak} without rows");
            }
        }
        Ok(())
    }
}
