//! The walk over a module, and what can be asked of its result.

use std::collections::{HashMap, HashSet};
use std::fmt;

use super::module::Identity;
use super::outline::Node;
use super::{Buffer, Counter, Entry, Flag, Module, Outline, Visitor};
use crate::error::invalid;
use crate::{Parameter, Result, Variable, VariableId};

/// All that a module holds, by dotted path, in depth-first order. Printing it gives a summary.
///
/// An entry that can be reached by several paths is listed once, under the first. The others are
/// its [aliases](Tree::aliases).
pub struct Tree<'a> {
    pub(crate) outline: Outline,
    entries: Vec<Entry<'a>>,
    type_name: &'static str,
}

/// What tells an entry from all others.
#[derive(PartialEq, Eq, Hash)]
enum Key {
    Variable(VariableId),
    Host(usize),
    Module(Identity),
}

impl Key {
    fn of(entry: Entry<'_>) -> Option<Key> {
        match entry {
            Entry::Parameter(parameter) => Some(Key::Variable(parameter.id())),
            Entry::Buffer(buffer) => Some(Key::Variable(buffer.variable.id())),
            Entry::Counter(counter) | Entry::Flag(Flag(counter)) => {
                Some(Key::Host(counter.address()))
            }
            // Distinct values of no size can have one address.
            Entry::Module(module) => {
                let identity = module.identity();
                (identity.size > 0).then_some(Key::Module(identity))
            }
        }
    }
}

/// Adds entries to a tree, and recognizes those that it has already.
struct Builder<'a> {
    tree: Tree<'a>,
    first_nodes: HashMap<Key, usize>,
}

impl<'a> Builder<'a> {
    fn new(type_name: &'static str) -> Builder<'a> {
        let tree = Tree { outline: Outline::default(), entries: Vec::new(), type_name };
        Builder { tree, first_nodes: HashMap::new() }
    }

    /// The new node, unless it is an alias.
    fn add(
        &mut self,
        parent: Option<usize>,
        name: String,
        entry: Entry<'a>,
    ) -> Result<Option<usize>> {
        let node = self.tree.entries.len();
        let first = Key::of(entry).map_or(node, |key| *self.first_nodes.entry(key).or_insert(node));
        let is_parameter = matches!(entry, Entry::Parameter(_));
        self.tree.outline.push(Node { name, parent, first, is_parameter })?;
        self.tree.entries.push(entry);
        Ok((first == node).then_some(node))
    }
}

pub(crate) fn check_name(name: &str, owner: impl FnOnce() -> String) -> Result<()> {
    if name.is_empty() || name.contains('.') {
        let owner = owner();
        return Err(invalid(format!(
            "the name {name:?} in {owner} must not be empty or contain a dot"
        )));
    }
    Ok(())
}

impl<'a> Tree<'a> {
    pub(super) fn of<M: Module + ?Sized>(root: &'a M) -> Result<Tree<'a>> {
        let mut builder = Builder::new(root.identity().type_name);
        let mut ancestors = HashSet::from([root.identity()]);
        let mut stack = vec![(None, root.identity(), Visitor::over(root).entries.into_iter())];
        while let Some((parent, identity, remaining)) = stack.last_mut() {
            let parent = *parent;
            let Some((name, entry)) = remaining.next() else {
                ancestors.remove(identity);
                stack.pop();
                continue;
            };
            check_name(&name, || builder.tree.outline.describe(parent))?;
            let new_node = builder.add(parent, name, entry)?;
            let Entry::Module(child) = entry else { continue };
            if ancestors.contains(&child.identity()) {
                let path = builder.tree.outline.path(builder.tree.entries.len() - 1);
                return Err(invalid(format!("the module at `{path}` contains itself: a cycle")));
            }
            if new_node.is_some() {
                ancestors.insert(child.identity());
                stack.push((new_node, child.identity(), Visitor::over(child).entries.into_iter()));
            }
        }
        Ok(builder.tree)
    }

    /// A tree of one level whose names are whole paths: the state that `T` keeps about a module.
    pub(crate) fn flat<T>(
        leaves: impl IntoIterator<Item = (String, Entry<'a>)>,
    ) -> Result<Tree<'a>> {
        let mut builder = Builder::new(std::any::type_name::<T>());
        for (path, entry) in leaves {
            builder.add(None, path, entry)?;
        }
        Ok(builder.tree)
    }

    /// The tree of the root's own entries, without what its children hold.
    pub fn direct(&self) -> Tree<'a> {
        let mut builder = Builder::new(self.type_name);
        for (node, &entry) in self.outline.nodes.iter().zip(&self.entries) {
            if node.parent.is_none() {
                builder.add(None, node.name.clone(), entry).expect("the walk checked these names");
            }
        }
        builder.tree
    }

    /// The entry at `path`, which may be an alias.
    pub fn get(&self, path: &str) -> Option<Entry<'a>> {
        self.outline.find(path).map(|node| self.entries[node])
    }

    /// The entries of every kind.
    pub fn entries(&self) -> Vec<(String, Entry<'a>)> {
        self.list(Some)
    }

    /// The parameters, frozen or not.
    pub fn parameters(&self) -> Vec<(String, Parameter)> {
        self.list(|entry| if let Entry::Parameter(it) = entry { Some(it.clone()) } else { None })
    }

    /// The buffers, persistent or not.
    pub fn buffers(&self) -> Vec<(String, Buffer)> {
        self.list(|entry| if let Entry::Buffer(it) = entry { Some(it.clone()) } else { None })
    }

    /// The counters.
    pub fn counters(&self) -> Vec<(String, Counter)> {
        self.list(|entry| if let Entry::Counter(it) = entry { Some(it.clone()) } else { None })
    }

    /// The flags.
    pub fn flags(&self) -> Vec<(String, Flag)> {
        self.list(|entry| if let Entry::Flag(it) = entry { Some(it.clone()) } else { None })
    }

    /// The modules below the root.
    pub fn modules(&self) -> Vec<(String, &'a dyn Module)> {
        self.list(|entry| if let Entry::Module(it) = entry { Some(it) } else { None })
    }

    /// Each later path to an entry, with its first path. A shared child is one alias, whatever it holds.
    pub fn aliases(&self) -> Vec<(String, String)> {
        let firsts = self.outline.nodes.iter().map(|node| node.first).enumerate();
        firsts
            .filter(|(node, first)| node != first)
            .map(|(node, first)| (self.outline.path(node), self.outline.path(first)))
            .collect()
    }

    fn list<T>(&self, pick: impl Fn(Entry<'a>) -> Option<T>) -> Vec<(String, T)> {
        let picked = self.distinct().filter_map(|(node, entry)| Some((node, pick(entry)?)));
        picked.map(|(node, item)| (self.outline.path(node), item)).collect()
    }

    /// Each entry once, with its first node.
    pub(crate) fn distinct(&self) -> impl Iterator<Item = (usize, Entry<'a>)> {
        let all = self.entries.iter().copied().enumerate();
        all.filter(|&(node, _)| self.outline.nodes[node].first == node)
    }

    pub(super) fn variables(&self) -> impl Iterator<Item = &'a Variable> {
        self.distinct().filter_map(|(_, entry)| match entry {
            Entry::Parameter(parameter) => Some(&**parameter),
            Entry::Buffer(buffer) => Some(&buffer.variable),
            _ => None,
        })
    }

    pub(super) fn count_parameters(&self, include: impl Fn(&Parameter) -> bool) -> usize {
        let sizes = self.distinct().map(|(_, entry)| match entry {
            Entry::Parameter(parameter) if include(parameter) => parameter.shape().iter().product(),
            _ => 0,
        });
        sizes.sum()
    }

    /// The parameters at or below the paths that match `pattern`, of which there must be one.
    pub(crate) fn select(&self, pattern: &str) -> Result<Vec<&'a Parameter>> {
        let marked = self.entries.iter().zip(self.outline.select(pattern)?);
        let parameters = marked.filter_map(|marked| match marked {
            (&Entry::Parameter(parameter), true) => Some(parameter),
            _ => None,
        });
        Ok(parameters.collect())
    }
}

impl fmt::Display for Tree<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", without_module_paths(self.type_name))?;
        for (index, (node, entry)) in self.outline.nodes.iter().zip(&self.entries).enumerate() {
            write!(f, "{}{}: ", "  ".repeat(self.outline.ancestry(index).count()), node.name)?;
            match entry {
                _ if node.first != index => {
                    writeln!(f, "same as {}", self.outline.path(node.first))
                }
                Entry::Parameter(parameter) => {
                    let note = if parameter.is_trainable() { "" } else { ", frozen" };
                    writeln!(f, "{} {:?}{note}", parameter.dtype(), parameter.shape())
                }
                Entry::Buffer(buffer) => {
                    let note = if buffer.is_persistent() { "" } else { ", not saved" };
                    let (dtype, shape) = (buffer.variable.dtype(), buffer.variable.shape());
                    writeln!(f, "{dtype} {shape:?}, buffer{note}")
                }
                Entry::Counter(counter) => writeln!(f, "{}", counter.get()),
                Entry::Flag(flag) => writeln!(f, "{}", flag.get()),
                Entry::Module(module) => {
                    writeln!(f, "{}", without_module_paths(module.identity().type_name))
                }
            }?;
        }
        let trainable = self.count_parameters(Parameter::is_trainable);
        write!(f, "{} parameters, {trainable} trainable", self.count_parameters(|_| true))
    }
}

impl fmt::Debug for Tree<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Turns `alloc::vec::Vec<app::Block>` into `Vec<Block>`.
fn without_module_paths(type_name: &str) -> String {
    let words = type_name.split_inclusive(['<', '>', '[', ']', '&', ',', ' ']);
    words.map(|word| word.rsplit("::").next().unwrap_or(word)).collect()
}
