//! The ops that random programs are made of. One that does not fit its operand records nothing.

use rushlight::DType::{Bool, F32};
use rushlight::prelude::*;

use super::operands::MOST_ELEMENTS;
use super::program::{Family, Program, Value};

type Unary = (&'static str, fn(&Tensor) -> Tensor);
type Binary = (&'static str, fn(&Tensor, &Tensor) -> Tensor);

const WHOLE_UNARY: [Unary; 6] = [
    ("neg()", |x| -x),
    ("abs()", Tensor::abs),
    ("relu()", Tensor::relu),
    ("mul(2)", |x| x * 2),
    ("add(1)", |x| x + 1),
    ("detach()", Tensor::detach),
];

const SMOOTH_UNARY: [Unary; 9] = [
    ("tanh()", Tensor::tanh),
    ("sin()", Tensor::sin),
    ("sigmoid()", Tensor::sigmoid),
    ("gelu()", Tensor::gelu),
    ("gelu_tanh()", Tensor::gelu_tanh),
    ("cos().exp()", |x| x.cos().exp()),
    ("square().add(1.0).rsqrt()", |x| (x.square() + 1.0).rsqrt()),
    ("mul(0.7)", |x| x * 0.7),
    ("dropout(0.3)", |x| x.dropout(0.3)),
];

/// The first three are smooth.
const BINARY: [Binary; 6] = [
    ("a + b", |a, b| a + b),
    ("b - a", |a, b| b - a),
    ("a * b", |a, b| a * b),
    ("a.lt(b).select(a, b)", |a, b| a.lt(b).select(a, b)),
    ("a.eq(b).to(a.dtype())", |a, b| a.eq(b).to(a.dtype())),
    ("a.detach().maximum(b.detach())", |a, b| a.detach().maximum(b.detach())),
];

impl Program<'_> {
    pub fn record_op(&mut self) {
        let x = self.any();
        let is_smooth = self.family == Family::Smooth;
        let dim = (x.tensor.rank() > 0).then(|| self.choices.below(x.tensor.rank()));
        match (self.choices.below(26), dim) {
            (0..3, _) => {
                let (name, function) =
                    self.choices.choose(if is_smooth { &SMOOTH_UNARY[..] } else { &WHOLE_UNARY });
                self.keep(format_args!("{x}.{name}"), function(&x.tensor));
            }
            (3..7, _) => {
                let other = self.broadcasting(x.tensor.shape(), x.tensor.dtype());
                let (name, function) =
                    self.choices.choose(&BINARY[..if is_smooth { 3 } else { 6 }]);
                let name = format!("{{ let (a, b) = (&{x}, &{other}); {name} }}");
                self.keep(format_args!("{name}"), function(&x.tensor, &other.tensor));
            }
            (7, _) => {
                let (mask, other) = (
                    self.fresh(x.tensor.shape(), Bool),
                    self.broadcasting(x.tensor.shape(), x.tensor.dtype()),
                );
                self.keep(
                    format_args!("{mask}.select({x}, {other})"),
                    mask.tensor.select(&x.tensor, &other.tensor),
                );
            }
            (8..10, _) => self.reshape(x),
            (10..12, _) => {
                let order = self.choices.permutation(x.tensor.rank());
                self.keep(format_args!("{x}.permute({order:?})"), x.tensor.permute(&order));
            }
            (12, _) | (_, None) => self.expand(x),
            (13..15, Some(dim)) => self.split(x, dim),
            (15..17, Some(dim)) => self.join(x, dim),
            (17..20, Some(dim)) => self.reduce(x, dim),
            (20..22, Some(_)) => self.multiply(x),
            (22, Some(dim)) => self.index(x, dim),
            (_, Some(dim)) if is_smooth => self.formula(x, dim),
            (23, Some(_)) => self.multiply(x),
            (_, Some(_)) => {
                let dtype = self.dtype();
                self.cast(x, dtype);
            }
        }
    }

    fn reshape(&mut self, x: Value) {
        let (mut shape, mut rest) = (Vec::new(), x.tensor.numel());
        for _ in 0..self.choices.below(4) {
            let divisors =
                Vec::from_iter((1..=rest.clamp(1, 64)).filter(|&size| rest.is_multiple_of(size)));
            shape.push(self.choices.choose(&divisors));
            rest /= shape[shape.len() - 1];
        }
        shape.insert(self.choices.below(shape.len() + 1), rest);
        self.keep(format_args!("{x}.reshape({shape:?})"), x.tensor.reshape(&shape));
    }

    fn expand(&mut self, x: Value) {
        if x.tensor.rank() < 5 {
            let (dim, mut shape) =
                (self.choices.below(x.tensor.rank() + 1), x.tensor.shape().to_vec());
            shape.insert(dim, self.size_beside(extent(&shape)));
            self.keep(
                format_args!("{x}.unsqueeze({dim}).expand({shape:?})"),
                x.tensor.unsqueeze(dim).expand(&shape),
            );
        }
    }

    fn split(&mut self, x: Value, dim: usize) {
        let size = x.tensor.size(dim);
        let first = self.choices.below(size);
        let second = (1 + self.choices.below(size - first)).min(size - first);
        let sizes = [first, second, size - first - second];
        let parts = x.tensor.split(&sizes, dim);
        for part in [0, 2, 1] {
            if part == 1 || (sizes[part] > 0 && self.choices.chance(0.5)) {
                self.keep(
                    format_args!("{x}.split(&{sizes:?}, {dim})[{part}]"),
                    parts[part].clone(),
                );
            }
        }
    }

    fn join(&mut self, x: Value, dim: usize) {
        if extent(x.tensor.shape()) > MOST_ELEMENTS / 2 {
            return;
        }
        let mut parts = vec![x.clone()];
        for _ in 0..1 + self.choices.below(2) {
            let mut shape = x.tensor.shape().to_vec();
            if self.choices.chance(0.4) {
                shape[dim] = 1;
                shape[dim] = self.size_beside(4 * extent(&shape));
            }
            let part = self.fitting(&shape, x.tensor.dtype());
            parts.insert(self.choices.below(parts.len() + 1), part);
        }
        let names: Vec<String> = parts.iter().map(Value::to_string).collect();
        let tensors: Vec<&Tensor> = parts.iter().map(|part| &part.tensor).collect();
        self.keep(format_args!("cat(&[{}], {dim})", names.join(", ")), Tensor::cat(&tensors, dim));
    }

    fn reduce(&mut self, x: Value, dim: usize) {
        let (keep, tensor) = (self.choices.chance(0.6), &x.tensor);
        let (name, result) = match (self.choices.below(8), self.family, tensor.size(dim)) {
            (0, ..) => return drop(self.keep(format_args!("{x}.sum()"), tensor.sum())),
            (1..4, Family::Smooth, 1..) => ("mean_dim", tensor.mean_dim(dim, keep)),
            // Ties would share the gradient in fractions.
            (1, Family::Whole, 1..) => ("detach().min_dim", tensor.detach().min_dim(dim, keep)),
            (2, Family::Whole, 1..) => ("argmax", tensor.argmax(dim, keep)),
            (3, Family::Whole, 1..) => ("max_with_index", tensor.max_with_index(dim, keep).0),
            _ => ("sum_dim", tensor.sum_dim(dim, keep)),
        };
        let reduced = self.keep(format_args!("{x}.{name}({dim}, {keep})"), result);
        if keep && self.choices.chance(0.5) {
            let reduced = self.cast(reduced, tensor.dtype());
            self.keep(format_args!("{x} - {reduced}"), tensor - &reduced.tensor);
        }
    }

    fn multiply(&mut self, x: Value) {
        let x = if x.tensor.dtype().is_float() { x } else { self.cast(x, F32) };
        let (shape, dtype) = (x.tensor.shape(), x.tensor.dtype());
        let (rows, inner) = (extent(&shape[..shape.len() - 1]), x.tensor.size(-1));
        let columns = self.size_beside(rows.max(inner));
        match self.choices.below(4) {
            0 if shape.len() >= 2 && rows * x.tensor.size(-2) <= MOST_ELEMENTS => {
                let other = self.fitting(shape, dtype);
                self.keep(
                    format_args!("{x}.matmul(&{other}.t())"),
                    x.tensor.matmul(&other.tensor.t()),
                );
            }
            0 | 1 => {
                let batch = &shape[..shape.len().saturating_sub(2)];
                let batch =
                    batch.iter().map(|&size| if self.choices.chance(0.3) { 1 } else { size });
                let shape = Vec::from_iter(batch.chain([inner, columns]));
                let other = self.fitting(&shape, dtype);
                self.keep(format_args!("{x}.matmul(&{other})"), x.tensor.matmul(&other.tensor));
            }
            _ => {
                let weight = self.fitting(&[columns, inner], dtype);
                let narrows = self.family == Family::Whole && self.choices.chance(0.4);
                let cast = if narrows { DType::BF16 } else { F32 };
                let product = autocast(cast, || x.tensor.linear(&weight.tensor, None));
                let product = self.keep(
                    format_args!("autocast({cast:?}, || {x}.linear(&{weight}, None))"),
                    product,
                );
                if self.choices.chance(0.6) {
                    let bias = self.fitting(&[columns], product.tensor.dtype());
                    self.keep(format_args!("{product} + {bias}"), &product.tensor + &bias.tensor);
                }
            }
        }
    }

    fn index(&mut self, x: Value, dim: usize) {
        let (tensor, size) = (&x.tensor, x.tensor.size(dim));
        if size == 0 {
            return;
        }
        let mut shape = tensor.shape().to_vec();
        let count = self.size_beside(extent(&shape) / size);
        let length = count.min(size);
        let start = self.data.below(size - length + 1);
        match self.choices.below(4) {
            0 => {
                let indices = self.indices(&[count], size);
                self.keep(
                    format_args!("{x}.index_select({dim}, &{indices})"),
                    tensor.index_select(dim, &indices.tensor),
                )
            }
            1 => {
                shape[dim] = count;
                let indices = self.indices(&shape, size);
                self.keep(
                    format_args!("{x}.gather({dim}, &{indices})"),
                    tensor.gather(dim, &indices.tensor),
                )
            }
            2 => self.keep(
                format_args!("{x}.narrow({dim}, {start}, {length})"),
                tensor.narrow(dim, start, length),
            ),
            _ => {
                shape[dim] = length;
                let source = self.fitting(&shape, tensor.dtype());
                let placed = tensor.slice_scatter(&source.tensor, dim, start);
                self.keep(format_args!("{x}.slice_scatter(&{source}, {dim}, {start})"), placed)
            }
        };
    }

    fn formula(&mut self, x: Value, dim: usize) {
        let (tensor, width) = (&x.tensor, x.tensor.size(-1));
        let choice = self.choices.below(7);
        if choice >= 5 && width > 0 {
            return self.attend(x);
        }
        match choice {
            0 => self.keep(format_args!("{x}.softmax({dim})"), tensor.softmax(dim)),
            1 => self.keep(format_args!("{x}.log_softmax({dim})"), tensor.log_softmax(dim)),
            _ if width == 0 => return,
            2 => {
                let [weight, bias] = [(); 2].map(|()| self.fitting(&[width], F32));
                let normed = tensor.layer_norm(Some(&weight.tensor), Some(&bias.tensor), 0.5);
                self.keep(
                    format_args!("{x}.layer_norm(Some(&{weight}), Some(&{bias}), 0.5)"),
                    normed,
                )
            }
            3 => self.keep(format_args!("{x}.rms_norm(None, 0.5)"), tensor.rms_norm(None, 0.5)),
            _ => {
                let labels = self.indices(&tensor.shape()[..tensor.rank() - 1], width);
                self.keep(
                    format_args!("{x}.cross_entropy_per_label(&{labels})"),
                    tensor.cross_entropy_per_label(&labels.tensor),
                )
            }
        };
    }

    fn attend(&mut self, x: Value) {
        let mut shape = x.tensor.shape().to_vec();
        while shape.len() < 4 {
            shape.insert(0, 1);
        }
        let &[batch, heads @ (1..), queries @ ..300, size @ ..300] = &shape[..] else { return };
        let kv_heads = if self.choices.chance(0.5) { heads } else { 1 };
        let keys = if self.choices.chance(0.6) { queries } else { self.size().min(33) };
        let [k, v] = [(); 2].map(|()| self.fitting(&[batch, kv_heads, keys, size], F32));
        let (causal, rate) = (self.choices.chance(0.5), self.choices.choose(&[0.0, 0.0, 0.25]));
        let scale = 0.25 / size as f64;
        let mut options = AttentionOptions::new().causal(causal).dropout(rate).scale(scale);
        let mut text = format!("causal({causal}).dropout({rate:?}).scale({scale:?})");
        if self.choices.chance(0.25) {
            let mask = self.fresh(&[queries, keys], Bool);
            (options, text) = (options.mask(&mask.tensor), format!("{text}.mask(&{mask})"));
        }
        self.has_attention = true;
        let output = x.tensor.reshape(&shape).attention(&k.tensor, &v.tensor, &options);
        self.keep(format_args!("{x}.reshape({shape:?}).attention(&{k}, &{v}, {text})"), output);
    }
}

/// The number of elements, were no dimension empty.
fn extent(shape: &[usize]) -> usize {
    shape.iter().map(|&size| size.max(1)).product()
}
