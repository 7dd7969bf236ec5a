//! The trait of models and their parts.

use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;

use super::handles::move_variable;
use super::{Entry, EvalGuard, Field, Mode, Tree, Visitor};
use crate::error::invalid;
use crate::{DType, Device, Parameter, Result};

/// A model or a part of one: a tree of parameters, buffers, counters, flags and other modules.
///
/// Derive it, or fill a [`Registry`](super::Registry). `Vec`s and arrays are modules whose entries
/// go by position. [`Stateful`](super::Stateful) saves and loads every module.
///
/// ```
/// use rushlight::prelude::*;
///
/// #[derive(Module)]
/// struct Classifier {
///     blocks: Vec<Linear>,
///     #[module(rename = "head")]
///     output: Linear,
/// }
///
/// let device = Device::cpu()?;
/// let model = Classifier {
///     blocks: vec![Linear::new(4, 8, &device)?],
///     output: Linear::without_bias(8, 2, &device)?,
/// };
/// model.freeze("blocks")?;
/// let names: Vec<String> = model.named_parameters()?.into_iter().map(|(name, _)| name).collect();
/// assert_eq!(names, ["blocks.0.weight", "blocks.0.bias", "head.weight"]);
/// # Ok::<(), rushlight::Error>(())
/// ```
pub trait Module {
    /// Lists the module's direct entries, in the same order at every call.
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>);

    /// What tells this module from others. A pointer answers for its target.
    #[doc(hidden)]
    fn identity(&self) -> Identity {
        Identity {
            address: std::ptr::from_ref(self).addr(),
            size: size_of_val(self),
            type_name: std::any::type_name::<Self>(),
        }
    }

    /// All that the module holds, for listing, look-up and printing. A bad name or a cycle is an error.
    fn tree(&self) -> Result<Tree<'_>> {
        Tree::of(self)
    }

    /// Every parameter with its path, depth first. A tied one appears once, under its first path.
    fn named_parameters(&self) -> Result<Vec<(String, Parameter)>> {
        Ok(self.tree()?.parameters())
    }

    /// The number of elements in all parameters, frozen or not. A tied one counts once.
    fn num_parameters(&self) -> Result<usize> {
        Ok(self.tree()?.count_parameters(|_| true))
    }

    /// Puts the whole tree in training mode, which is where a module starts.
    fn train(&self) {
        modes_of(self).iter().for_each(|mode| mode.set_training(true));
    }

    /// Puts the whole tree in evaluation mode.
    fn eval(&self) {
        modes_of(self).iter().for_each(|mode| mode.set_training(false));
    }

    /// The module's own [`Mode`], or without one, whether any part is training.
    /// A tree with no mode anywhere counts as training.
    fn is_training(&self) -> bool {
        if let Some(own) = Visitor::over(self).modes.first() {
            return own.is_training();
        }
        let modes = modes_of(self);
        modes.is_empty() || modes.iter().any(|mode| mode.is_training())
    }

    /// Puts the whole tree in evaluation mode until the guard is dropped.
    fn scoped_eval(&self) -> EvalGuard {
        EvalGuard::new(&modes_of(self))
    }

    /// Stops the training of every parameter at or below the paths that match `pattern`, in which
    /// `*` stands for any characters. A pattern that selects no parameter is an error.
    fn freeze(&self, pattern: &str) -> Result<()> {
        self.tree()?.select(pattern)?.iter().for_each(|parameter| parameter.set_trainable(false));
        Ok(())
    }

    /// Undoes [`Module::freeze`] for the parameters that `pattern` selects. One that is held in four
    /// bits or FP8 is an error.
    fn unfreeze(&self, pattern: &str) -> Result<()> {
        let selected = self.tree()?.select(pattern)?;
        if selected.iter().any(|parameter| parameter.is_packed()) {
            return Err(invalid(format!(
                "`{pattern}` selects a parameter in four bits or FP8, which cannot be trained"
            )));
        }
        selected.iter().for_each(|parameter| parameter.set_trainable(true));
        Ok(())
    }

    /// Moves every parameter and buffer to `device`. Ties hold. After an error, some may have moved.
    fn to_device(&self, device: &Device) -> Result<()> {
        self.tree()?.variables().try_for_each(|variable| move_variable(variable, device))
    }

    /// Converts every floating-point parameter and buffer to `dtype`. Ties hold.
    fn to_dtype(&self, dtype: DType) -> Result<()> {
        if !dtype.is_float() {
            return Err(invalid(format!("a module needs a floating-point dtype, not {dtype}")));
        }
        self.tree()?
            .variables()
            .filter(|variable| variable.dtype().is_float() && variable.dtype() != dtype)
            .try_for_each(|variable| variable.replace(&variable.tensor().detach().to(dtype)))
    }
}

/// Every mode in the tree. Names and cycles do not matter here, so this cannot fail.
pub(super) fn modes_of<M: Module + ?Sized>(root: &M) -> Vec<&Mode> {
    let mut seen = HashSet::from([root.identity()]);
    let mut stack = vec![Visitor::over(root)];
    let mut modes = Vec::new();
    while let Some(listed) = stack.pop() {
        modes.extend(listed.modes);
        for (_, entry) in listed.entries {
            if let Entry::Module(child) = entry
                && seen.insert(child.identity())
            {
                stack.push(Visitor::over(child));
            }
        }
    }
    modes
}

/// An address alone would confuse a struct with its first field.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Identity {
    address: usize,
    pub(super) size: usize,
    pub(super) type_name: &'static str,
}

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        impl<M: Module + ?Sized> Module for $pointer {
            fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
                (**self).visit(visitor);
            }

            fn identity(&self) -> Identity {
                (**self).identity()
            }
        }
    )*};
}
pointers!(&M, Box<M>, Rc<M>, Arc<M>);

impl<T: Field> Module for [T] {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        for (position, field) in self.iter().enumerate() {
            visitor.field(&position.to_string(), field);
        }
    }
}

impl<T: Field, const N: usize> Module for [T; N] {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.as_slice().visit(visitor);
    }
}

impl<T: Field> Module for Vec<T> {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.as_slice().visit(visitor);
    }
}
