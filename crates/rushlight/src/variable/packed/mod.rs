//! The forms in which a frozen parameter is held in fewer bits.

mod eight_bit;
mod nibbles;

pub(super) use self::eight_bit::EightBit;
pub(super) use self::nibbles::Nibbles;
use crate::{Tensor, Variable};

pub(crate) enum Packed {
    Four(Nibbles),
    Eight(EightBit),
}

impl Packed {
    pub fn shape(&self) -> &[usize] {
        match self {
            Packed::Four(nibbles) => &nibbles.shape,
            Packed::Eight(bytes) => &bytes.shape,
        }
    }

    pub fn variables(&self) -> Vec<&Variable> {
        match self {
            Packed::Four(nibbles) => nibbles.variables().collect(),
            Packed::Eight(bytes) => bytes.variables().into(),
        }
    }

    #[track_caller]
    pub fn decode(&self) -> Tensor {
        match self {
            Packed::Four(nibbles) => nibbles.decode(),
            Packed::Eight(bytes) => bytes.decode(),
        }
    }

    #[track_caller]
    pub fn draw(&self, spread: f64) {
        match self {
            Packed::Four(nibbles) => nibbles.draw(spread),
            Packed::Eight(bytes) => bytes.draw(spread),
        }
    }

    pub fn nibbles(&self) -> Option<&Nibbles> {
        if let Packed::Four(nibbles) = self { Some(nibbles) } else { None }
    }
}
