//! The course of a random program: its rounds, gradients, assignments and reads.

use std::fmt::{self, Write};

use rushlight::prelude::*;

use crate::support::{Rng, Tolerance, Values};

/// Values above this size are brought back down before they are used again.
const LARGEST_OPERAND: f32 = 16.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    /// Small whole numbers, on which all devices agree exactly, comparisons included.
    Whole,
    /// Fractions in f32, under ops that a rounding error cannot tip over.
    Smooth,
}

#[derive(Default)]
pub struct Transcript {
    pub listing: String,
    pub readings: Vec<Reading>,
    /// The size of each value's largest element, which only the reference run measures.
    largest: Vec<f32>,
}

pub struct Reading {
    pub name: String,
    pub values: Values,
    pub tolerance: Tolerance,
}

#[derive(Clone)]
pub struct Value {
    number: usize,
    pub tensor: Tensor,
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "t{}", self.number)
    }
}

pub struct Program<'a> {
    pub family: Family,
    pub device: Device,
    /// Decides the program. Nothing that it decides depends on the data.
    pub choices: Rng,
    pub data: Rng,
    /// The values that later ops may use, latest last.
    pub pool: Vec<Value>,
    /// Each parameter's versions. Only the reference run makes more than one.
    parameters: Vec<Vec<Parameter>>,
    /// Gradients that wait to be read.
    gradients: Vec<Value>,
    /// Whether a second derivative would be refused.
    pub has_attention: bool,
    has_narrow_floats: bool,
    count: usize,
    reference: Option<&'a Transcript>,
    transcript: Transcript,
}

impl<'a> Program<'a> {
    /// Runs the program of `seed` on the data of `data`: as the reference, unless one is given.
    pub fn run(
        family: Family,
        seed: u64,
        data: u64,
        device: &Device,
        reference: Option<&'a Transcript>,
    ) -> Transcript {
        device.seed(seed + data);
        let mut program = Program {
            family,
            device: device.clone(),
            choices: Rng::new(seed, family as u64),
            data: Rng::new(seed, 2 + data),
            pool: Vec::new(),
            parameters: Vec::new(),
            gradients: Vec::new(),
            has_attention: false,
            has_narrow_floats: false,
            count: 0,
            reference,
            transcript: Transcript::default(),
        };
        for _ in 0..1 + program.choices.below(3) {
            program.round();
        }
        while let Some(value) = program.pool.pop() {
            program.read(&value, false);
        }
        for number in 0..program.parameters.len() {
            let value = program.use_parameter(number);
            program.read(&value, false);
        }
        program.transcript
    }

    fn round(&mut self) {
        if self.choices.chance(0.3) {
            self.record_round();
        } else {
            self.say(format_args!("device.step(|| {{"));
            let device = self.device.clone();
            let record = || {
                self.record_round();
                let returned: Vec<Value> = self
                    .pool
                    .iter()
                    .filter(|_| self.choices.chance(0.7))
                    .chain(&self.gradients)
                    .cloned()
                    .collect();
                let names: Vec<String> = returned.iter().map(Value::to_string).collect();
                self.say(format_args!("vec![{}] }});", names.join(", ")));
                Vec::from_iter(returned.into_iter().map(|value| value.tensor))
            };
            device.step(record).unwrap();
        }
        while let Some(gradient) = self.gradients.pop() {
            self.read(&gradient, true);
        }
    }

    fn record_round(&mut self) {
        let longest = self.choices.choose(&[6, 12, 12, 40]);
        for _ in 0..2 + self.choices.below(longest) {
            match self.choices.below(40) {
                0 => {
                    let value = self.any();
                    self.read(&value, false);
                }
                1 => self.differentiate(),
                2..=4 => self.assign(),
                _ => self.record_op(),
            }
        }
        if self.choices.chance(0.6) {
            self.differentiate();
        }
        while self.choices.chance(0.4) {
            self.assign();
        }
        // What is dropped here is free to be fused away.
        let last = self.pool.pop();
        self.pool.retain(|_| self.choices.chance(0.12));
        self.pool.extend(last);
        let names: Vec<String> = self.pool.iter().map(Value::to_string).collect();
        self.say(format_args!("// only {} and the gradients are kept", names.join(", ")));
    }

    fn differentiate(&mut self) {
        let mut tracked = self.pool.iter().rev().filter(|value| value.tensor.requires_grad());
        let Some(output) = tracked.next().cloned() else { return };
        let mut loss = output.tensor.to(DType::F32);
        let mut text = format!("{output}.to(F32)");
        if self.choices.chance(0.8) {
            let weights = self.fresh(output.tensor.shape(), DType::F32);
            (loss, text) = (loss * &weights.tensor, format!("({text} * {weights})"));
        }
        let keeps_graph = !self.has_attention && self.choices.chance(0.25);
        let gradients = if keeps_graph {
            self.say(format_args!("let gradients = {text}.sum().backward_with_graph();"));
            loss.sum().backward_with_graph()
        } else {
            self.say(format_args!(
                "let gradients = {text}.sum().backward(); // and all are detached"
            ));
            self.pool.iter_mut().for_each(|value| value.tensor = value.tensor.detach());
            loss.sum().backward()
        };
        for number in 0..self.parameters.len() {
            let parts = self.parameters[number].iter().filter_map(|version| gradients.get(version));
            let Some(gradient) = parts.cloned().reduce(|sum, part| sum + part) else { continue };
            let gradient = self.name(format_args!("gradients.get(&p{number})"), gradient);
            if self.choices.chance(0.6) {
                self.gradients.push(gradient.clone());
            }
            // A large gradient may have been rounded on its way, and would spoil exact results.
            let usable =
                if self.family == Family::Whole && self.largest(&gradient) > LARGEST_OPERAND {
                    self.keep(format_args!("{gradient} * 0.0"), &gradient.tensor * 0.0)
                } else {
                    self.keep(format_args!("{gradient}"), gradient.tensor.clone())
                };
            match self.choices.below(4) {
                0 => self.add_to(number, usable),
                1 => self.pool.truncate(self.pool.len() - 1),
                _ => {}
            }
        }
    }

    fn assign(&mut self) {
        if self.parameters.is_empty() {
            return;
        }
        let number = self.choices.below(self.parameters.len());
        let first = &self.parameters[number][0];
        let value = self.fitting(&first.shape(), first.dtype());
        if self.choices.chance(0.5) {
            self.add_to(number, value);
        } else {
            self.set(number, value);
        }
    }

    fn add_to(&mut self, number: usize, value: Value) {
        let own = self.use_parameter(number);
        let sum = self.keep(format_args!("{own} + {value}"), &own.tensor + &value.tensor);
        self.set(number, sum);
    }

    fn set(&mut self, number: usize, value: Value) {
        self.say(format_args!("p{number}.assign(&{value});"));
        match self.reference {
            Some(_) => self.parameters[number][0].assign(&value.tensor),
            None => self.parameters[number].push(Parameter::new(&value.tensor).unwrap()),
        }
    }

    fn read(&mut self, value: &Value, is_gradient: bool) {
        self.say(format_args!("{value}.to_vec();"));
        let values = Values::read(&value.tensor);
        let tolerance = match self.family {
            Family::Smooth => Tolerance::Absolute(5e-4 * values.largest().max(1.0)),
            // Inside a backward pass, sums grow past what 16 bits hold exactly.
            Family::Whole if is_gradient && self.has_narrow_floats => {
                Tolerance::OfLargest(1.0 / 64.0)
            }
            Family::Whole if is_gradient => Tolerance::OfLargest(1e-5),
            Family::Whole => Tolerance::Absolute(0.0),
        };
        self.transcript.readings.push(Reading { name: value.to_string(), values, tolerance });
    }

    /// A use of a parameter of this shape and type, which is made if need be.
    pub fn parameter(&mut self, shape: &[usize], dtype: DType) -> Value {
        let fits = |versions: &Vec<Parameter>| {
            versions[0].shape() == shape && versions[0].dtype() == dtype
        };
        let number = match self.parameters.iter().position(fits) {
            Some(number) if self.choices.chance(0.5) => number,
            _ => {
                let (first, number) = (self.fresh(shape, dtype), self.parameters.len());
                self.say(format_args!("let p{number} = Parameter::new(&{first});"));
                self.parameters.push(vec![Parameter::new(&first.tensor).unwrap()]);
                number
            }
        };
        self.use_parameter(number)
    }

    fn use_parameter(&mut self, number: usize) -> Value {
        let tensor = self.parameters[number].last().unwrap().tensor();
        self.keep(format_args!("p{number}.tensor()"), tensor)
    }

    /// Lists a value and puts it in the pool, made small again if it has grown.
    pub fn keep(&mut self, text: fmt::Arguments, tensor: Tensor) -> Value {
        let mut value = self.name(text, tensor);
        let (largest, x) = (self.largest(&value), value.tensor.clone());
        if largest > LARGEST_OPERAND {
            value = if self.family == Family::Smooth {
                self.name(format_args!("{value} * {:?}", 2.0 / largest), x * (2.0 / largest))
            } else if x.dtype().is_float() {
                let remainder = &x - (x.detach() * 0.125).floor() * 8.0;
                self.name(
                    format_args!("{value} - ({value}.detach() * 0.125).floor() * 8.0"),
                    remainder,
                )
            } else {
                self.name(format_args!("{value}.clamp(-9, 9)"), x.clamp(-9, 9))
            };
        }
        self.pool.push(value.clone());
        value
    }

    /// Lists a value without offering it to other ops.
    pub fn name(&mut self, text: fmt::Arguments, tensor: Tensor) -> Value {
        let value = Value { number: self.count, tensor };
        self.count += 1;
        let (dtype, shape) = (value.tensor.dtype(), value.tensor.shape());
        self.has_narrow_floats |= matches!(dtype, DType::BF16 | DType::F16);
        self.say(format_args!("let {value} = {text}; // {dtype} {shape:?}"));
        if self.reference.is_none() {
            self.transcript.largest.push(Values::read(&value.tensor).largest());
        }
        value
    }

    fn largest(&self, value: &Value) -> f32 {
        self.reference.unwrap_or(&self.transcript).largest[value.number]
    }

    fn say(&mut self, line: fmt::Arguments) {
        writeln!(self.transcript.listing, "{line}").unwrap();
    }
}
