//! LSTM and GRU, with PyTorch's parameter names, order of gates and first values.
//!
//! A sequence is unrolled when it is recorded, so each length needs a plan. Pad to a few lengths.

use super::{Mode, Module, Visitor, init};
use crate::error::invalid;
use crate::{DType, Device, Parameter, Result, Tensor};

/// The settings of an [`Lstm`] or a [`Gru`].
#[derive(Clone, Copy, Debug)]
pub struct RnnOptions {
    layers: usize,
    bidirectional: bool,
    dropout: f64,
}

impl Default for RnnOptions {
    fn default() -> RnnOptions {
        RnnOptions { layers: 1, bidirectional: false, dropout: 0.0 }
    }
}

impl RnnOptions {
    /// One layer, in one direction.
    pub fn new() -> RnnOptions {
        RnnOptions::default()
    }

    /// How many layers are stacked.
    #[must_use]
    pub fn layers(self, layers: usize) -> RnnOptions {
        RnnOptions { layers, ..self }
    }

    /// Whether each layer also runs from the end, which doubles the width of its output.
    #[must_use]
    pub fn bidirectional(self, bidirectional: bool) -> RnnOptions {
        RnnOptions { bidirectional, ..self }
    }

    /// The dropout rate between layers, in training mode.
    #[must_use]
    pub fn dropout(self, dropout: f64) -> RnnOptions {
        RnnOptions { dropout, ..self }
    }

    fn directions(&self) -> usize {
        1 + usize::from(self.bidirectional)
    }
}

/// Long short-term memory.
///
/// ```
/// use rushlight::nn::{Lstm, RnnOptions};
/// # use rushlight::prelude::*;
///
/// # let device = Device::cpu()?;
/// let lstm = Lstm::new(8, 16, RnnOptions::new().layers(2), &device)?;
/// let (output, [hidden, _cell]) = lstm.forward(&Tensor::randn([4, 10, 8], &device), None, None);
/// assert_eq!((output.shape(), hidden.shape()), (&[4, 10, 16][..], &[2, 4, 16][..]));
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug, Module)]
pub struct Lstm(Stack);

impl Lstm {
    /// Layers whose parameters are uniform within `±1/√hidden`.
    pub fn new(inputs: usize, hidden: usize, options: RnnOptions, device: &Device) -> Result<Lstm> {
        Stack::new(4, inputs, hidden, options, device).map(Lstm)
    }

    /// Maps `[batch, steps, inputs]` to `[batch, steps, directions * hidden]`, and gives the last
    /// hidden and cell states.
    ///
    /// Each state is `[layers * directions, batch, hidden]`, and starts at zero if there is none.
    /// With integer `lengths` `[batch]`, a sequence ends there: its later outputs are zero. A
    /// length that is negative or over `steps` fails the next read.
    #[track_caller]
    pub fn forward(
        &self,
        x: &Tensor,
        state: Option<&[Tensor; 2]>,
        lengths: Option<&Tensor>,
    ) -> (Tensor, [Tensor; 2]) {
        self.0.run(
            x,
            state.map(<[_; 2]>::each_ref),
            lengths,
            |from_input, from_hidden, [_, cell]| {
                let (inputs, hiddens) = (from_input.chunk(4, 1), from_hidden.chunk(4, 1));
                let [enter, forget, new, show] =
                    [0, 1, 2, 3].map(|gate| &inputs[gate] + &hiddens[gate]);
                let cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh();
                [show.sigmoid() * cell.tanh(), cell]
            },
        )
    }
}

/// Gated recurrent units.
#[derive(Clone, Debug, Module)]
pub struct Gru(Stack);

impl Gru {
    /// Layers whose parameters are uniform within `±1/√hidden`.
    pub fn new(inputs: usize, hidden: usize, options: RnnOptions, device: &Device) -> Result<Gru> {
        Stack::new(3, inputs, hidden, options, device).map(Gru)
    }

    /// As [`Lstm::forward`], with the hidden state alone.
    #[track_caller]
    pub fn forward(
        &self,
        x: &Tensor,
        state: Option<&Tensor>,
        lengths: Option<&Tensor>,
    ) -> (Tensor, Tensor) {
        let state = state.map(|hidden| [hidden]);
        let (output, [hidden]) =
            self.0.run(x, state, lengths, |from_input, from_hidden, [hidden]| {
                let (inputs, hiddens) = (from_input.chunk(3, 1), from_hidden.chunk(3, 1));
                let [reset, keep] = [0, 1].map(|gate| (&inputs[gate] + &hiddens[gate]).sigmoid());
                [(&inputs[2] + reset * &hiddens[2]).tanh().lerp(hidden, keep)]
            });
        (output, hidden)
    }
}

const PARAMETER_NAMES: [&str; 4] = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"];

#[derive(Clone, Debug)]
struct Stack {
    /// For each layer and direction, in the order of [`PARAMETER_NAMES`].
    cells: Vec<[Parameter; 4]>,
    inputs: usize,
    hidden: usize,
    options: RnnOptions,
    mode: Mode,
}

impl Module for Stack {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        let directions = self.options.directions();
        for (number, cell) in self.cells.iter().enumerate() {
            let (layer, suffix) = (number / directions, ["", "_reverse"][number % directions]);
            for (name, parameter) in PARAMETER_NAMES.iter().zip(cell) {
                visitor.field(&format!("{name}_l{layer}{suffix}"), parameter);
            }
        }
        visitor.field("mode", &self.mode);
    }
}

impl Stack {
    fn new(
        gates: usize,
        inputs: usize,
        hidden: usize,
        options: RnnOptions,
        device: &Device,
    ) -> Result<Stack> {
        if hidden == 0 || options.layers == 0 || !(0.0..=1.0).contains(&options.dropout) {
            return Err(invalid(format!(
                "a recurrent layer needs hidden units, layers and a dropout rate between 0 and 1, not {hidden} and {options:?}"
            )));
        }
        let (rows, directions) = (gates * hidden, options.directions());
        let drawn = |shape: &[usize]| init::fan_in_parameter(shape, hidden, device);
        let cell = |number: usize| {
            let width = if number < directions { inputs } else { directions * hidden };
            Ok([drawn(&[rows, width])?, drawn(&[rows, hidden])?, drawn(&[rows])?, drawn(&[rows])?])
        };
        let cells = (0..options.layers * directions).map(cell).collect::<Result<_>>()?;
        Ok(Stack { cells, inputs, hidden, options, mode: Mode::new() })
    }

    /// `advance` takes the input's and the hidden state's share of the gates, and the states, of
    /// which the hidden one is first. All are f32, since a state sums over the whole sequence.
    #[track_caller]
    fn run<const N: usize>(
        &self,
        x: &Tensor,
        first: Option<[&Tensor; N]>,
        lengths: Option<&Tensor>,
        advance: impl Fn(Tensor, Tensor, &[Tensor; N]) -> [Tensor; N],
    ) -> (Tensor, [Tensor; N]) {
        let (inputs, dtype) = (self.inputs, self.cells[0][0].dtype());
        let (batch, steps) = match *x.shape() {
            [batch, steps @ (1..), width] if width == inputs => (batch, steps),
            _ => panic!("the layer takes [batch, steps, {inputs}], not {:?}", x.shape()),
        };
        let shape = [self.cells.len(), batch, self.hidden];
        let zeros = Tensor::zeros(shape, DType::F32, x.device());
        let first = first.unwrap_or([&zeros; N]);
        for state in first {
            assert!(
                state.shape() == shape,
                "the layer's state is {shape:?}, not {:?}",
                state.shape()
            );
        }
        if let Some(lengths) = lengths {
            let fits = lengths.dtype().is_integer() && lengths.shape() == [batch];
            assert!(fits, "the lengths must be {batch} integers, not {lengths:?}");
        }
        let is_inside = lengths.map(|lengths| {
            let times = Tensor::arange(steps, x.device()).unsqueeze(1);
            times.lt(lengths.checked_below(steps + 1)).unsqueeze(2).unbind(0)
        });

        let mut states = first.map(|state| state.to(DType::F32).unbind(0));
        let directions = self.options.directions();
        let mut x = x.transpose(0, 1);
        for (layer, cells) in self.cells.chunks(directions).enumerate() {
            if layer > 0 && self.options.dropout > 0.0 && self.mode.is_training() {
                x = x.dropout(self.options.dropout);
            }
            let mut sequences = Vec::new();
            for (direction, cell) in cells.iter().enumerate() {
                let number = layer * directions + direction;
                let [weight_ih, weight_hh, bias_ih, bias_hh] =
                    cell.each_ref().map(Parameter::tensor);
                // One matmul for all steps, whose results the outputs then replace.
                let mut sequence = x.linear(&weight_ih, Some(&bias_ih)).unbind(0);
                let mut state = states.each_ref().map(|all| all[number].clone());
                for step in 0..steps {
                    let time = if direction == 0 { step } else { steps - 1 - step };
                    let from_hidden = state[0].to(dtype).linear(&weight_hh, Some(&bias_hh));
                    let mut next =
                        advance(sequence[time].to(DType::F32), from_hidden.to(DType::F32), &state);
                    sequence[time] = next[0].to(dtype);
                    if let Some(is_inside) = is_inside.as_ref().map(|all| &all[time]) {
                        sequence[time] =
                            is_inside.select(&sequence[time], sequence[time].constant(0.0));
                        next = std::array::from_fn(|at| is_inside.select(&next[at], &state[at]));
                    }
                    state = next;
                }
                states.iter_mut().zip(state).for_each(|(all, last)| all[number] = last);
                sequences.push(Tensor::stack(&sequence, 0));
            }
            x = Tensor::cat(&sequences, 2);
        }
        (x.transpose(0, 1), states.map(|all| Tensor::stack(&all, 0).to(dtype)))
    }
}
