//! The passes of a convolution.

use std::fmt;

use super::{Form, LibraryOp, Operand, product};
use crate::convolution::{ConvolutionProblem, Role};

impl LibraryOp for ConvolutionProblem {
    fn operands(&self) -> Vec<Operand> {
        let operand = |role: Role| {
            Operand::read(role.into(), &self.shapes()[role as usize], self.dtype, Form::Aligned)
        };
        let [first, second] = self.result.others().map(operand);
        vec![first, second, operand(self.result).written()]
    }

    fn flops(&self) -> u64 {
        product(&[2, self.all_stops(), self.filters, self.filter_len()])
    }
}

impl From<Role> for super::Role {
    fn from(role: Role) -> super::Role {
        match role {
            Role::Input => super::Role::Input,
            Role::Weight => super::Role::Weight,
            Role::Output => super::Role::Output,
        }
    }
}

impl fmt::Display for ConvolutionProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ConvolutionProblem { dtype, batch, image, channels, filters, groups, .. } = *self;
        let pass = ["'s input gradient", "'s weight gradient", ""][self.result as usize];
        let [down, across] = self.window;
        write!(f, "convolution{pass} {batch} of {dtype} {}x{}x{channels}", image[0], image[1])?;
        write!(f, ", {filters} filters of {}x{}", down.size, across.size)?;
        let steps = [
            ("stride", [down.stride, across.stride]),
            ("dilation", [down.dilation, across.dilation]),
        ];
        for (name, [down, across]) in steps.into_iter().filter(|(_, step)| *step != [1, 1]) {
            write!(f, ", {name} {down}x{across}")?;
        }
        if groups > 1 { write!(f, ", {groups} groups") } else { Ok(()) }
    }
}
