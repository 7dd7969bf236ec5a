//! A module whose entries are chosen at run time.

use std::any::Any;
use std::collections::HashMap;
use std::fmt;

use super::module::modes_of;
use super::tree::check_name;
use super::{Field, Mode, Module, Visitor};
use crate::Result;
use crate::error::invalid;

/// A module that is filled at run time, for a tree whose shape comes from a config.
/// It gives the tree that a derived struct with the same fields would.
#[derive(Default)]
pub struct Registry {
    fields: Vec<(String, Box<dyn AnyField>)>,
    positions: HashMap<String, usize>,
    mode: Mode,
}

trait AnyField: Field + Any + Send + Sync {}

impl<T: Field + Any + Send + Sync> AnyField for T {}

impl Registry {
    /// An empty registry in training mode.
    pub fn new() -> Registry {
        Registry::default()
    }

    /// Adds a parameter, buffer, counter, flag or child. A child takes the registry's mode.
    ///
    /// A name that is empty, contains a dot or is in use is an error.
    pub fn insert(&mut self, name: &str, field: impl Field + Any + Send + Sync) -> Result<()> {
        check_name(name, || "a registry".to_owned())?;
        if self.positions.contains_key(name) {
            return Err(invalid(format!("the name {name:?} is used twice in a registry")));
        }
        for mode in modes_of(std::slice::from_ref(&field)) {
            mode.set_training(self.mode.is_training());
        }
        self.positions.insert(name.to_owned(), self.fields.len());
        self.fields.push((name.to_owned(), Box::new(field)));
        Ok(())
    }

    /// The entry that was inserted under `name`, if it is a `T`.
    pub fn get<T: Any>(&self, name: &str) -> Option<&T> {
        let field: &dyn Any = &*self.fields[*self.positions.get(name)?].1;
        field.downcast_ref()
    }
}

impl Module for Registry {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.field("mode", &self.mode);
        for (name, field) in &self.fields {
            visitor.field(name, &**field);
        }
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Registry ")?;
        f.debug_list().entries(self.fields.iter().map(|(name, _)| name)).finish()
    }
}

/// Nested registries are taken apart in a loop, so that their depth cannot overflow the stack.
impl Drop for Registry {
    fn drop(&mut self) {
        while let Some((_, mut field)) = self.fields.pop() {
            if let Some(nested) = (&mut *field as &mut dyn Any).downcast_mut::<Registry>() {
                self.fields.append(&mut nested.fields);
            }
        }
    }
}
