//! A module tree that is spelled out as dotted paths.

use rushlight::nn::{Field, Module, Visitor};

/// Fields under paths that are chosen at run time, in the order of their first mention.
#[derive(Default)]
pub(crate) struct Paths(Vec<(String, Node)>);

enum Node {
    Branch(Paths),
    Leaf(Box<dyn Field + Send + Sync>),
}

impl Paths {
    pub fn insert(&mut self, path: &str, field: impl Field + Send + Sync + 'static) {
        let Some((name, rest)) = path.split_once('.') else {
            return self.0.push((path.to_owned(), Node::Leaf(Box::new(field))));
        };
        if let Some((_, Node::Branch(branch))) = self.0.iter_mut().rfind(|(it, _)| it == name) {
            return branch.insert(rest, field);
        }
        let mut branch = Paths::default();
        branch.insert(rest, field);
        self.0.push((name.to_owned(), Node::Branch(branch)));
    }

    /// Lists a layer under `path` and hands it back. Clones of a layer share its parameters.
    pub fn name<L: Field + Clone + Send + Sync + 'static>(&mut self, path: &str, layer: L) -> L {
        self.insert(path, layer.clone());
        layer
    }
}

impl Module for Paths {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        for (name, node) in &self.0 {
            match node {
                Node::Branch(branch) => visitor.field(name, branch),
                Node::Leaf(field) => visitor.field(name, &**field),
            }
        }
    }
}
