//! The names in a module tree, without what they name.

use std::collections::HashMap;

use crate::Result;
use crate::error::invalid;

/// Names in depth-first order. Paths are built on demand, which keeps deep trees linear.
#[derive(Clone, Default)]
pub(crate) struct Outline {
    pub(super) nodes: Vec<Node>,
    /// The nodes directly below each module, by name. `None` is the root.
    children: HashMap<Option<usize>, HashMap<String, usize>>,
}

#[derive(Clone)]
pub(super) struct Node {
    pub name: String,
    pub parent: Option<usize>,
    /// The first node that names the same entry: this one, unless it is an alias.
    pub first: usize,
    pub is_parameter: bool,
}

impl Outline {
    /// Adds `node`, unless its parent has an entry of that name.
    pub(super) fn push(&mut self, node: Node) -> Result<()> {
        let siblings = self.children.entry(node.parent).or_default();
        if siblings.insert(node.name.clone(), self.nodes.len()).is_some() {
            let owner = self.describe(node.parent);
            return Err(invalid(format!("the name {:?} is used twice in {owner}", node.name)));
        }
        self.nodes.push(node);
        Ok(())
    }

    /// `node` and the modules that hold it, innermost first.
    pub(super) fn ancestry(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |&node| self.nodes[node].parent)
    }

    pub(crate) fn path(&self, node: usize) -> String {
        let mut names: Vec<&str> = self.ancestry(node).map(|at| &*self.nodes[at].name).collect();
        names.reverse();
        names.join(".")
    }

    pub(super) fn describe(&self, module: Option<usize>) -> String {
        module.map_or("the root module".to_owned(), |node| format!("`{}`", self.path(node)))
    }

    /// The first node of the entry at `path`, which may lead through aliases.
    pub(super) fn find(&self, path: &str) -> Option<usize> {
        let child = |parent, name| Some(self.nodes[*self.children.get(&parent)?.get(name)?].first);
        // The names of a flat tree are whole paths.
        child(None, path).or_else(|| {
            path.split('.').try_fold(None, |parent, name| child(parent, name).map(Some))?
        })
    }

    /// For each node, whether it is a parameter at or below a path that matches `pattern`.
    pub(crate) fn select(&self, pattern: &str) -> Result<Vec<bool>> {
        let mut stack: Vec<usize> = self.find(pattern).into_iter().collect();
        if pattern.contains('*') {
            let all = 0..self.nodes.len();
            stack.extend(all.filter(|&node| matches_pattern(pattern, &self.path(node))));
        }
        let mut selected = vec![false; self.nodes.len()];
        while let Some(node) = stack.pop() {
            let first = self.nodes[node].first;
            if !std::mem::replace(&mut selected[first], true) {
                stack.extend(self.children.get(&Some(first)).into_iter().flat_map(HashMap::values));
            }
        }
        for (selected, node) in selected.iter_mut().zip(&self.nodes) {
            *selected &= node.is_parameter;
        }
        if selected.contains(&true) {
            return Ok(selected);
        }
        let example = self.nodes.iter().position(|node| node.is_parameter);
        let hint = example.map(|node| format!("; paths look like `{}`", self.path(node)));
        Err(invalid(format!("no parameter matches `{pattern}`{}", hint.unwrap_or_default())))
    }
}

/// Whether all of `path` matches `pattern`, in which `*` stands for any characters.
fn matches_pattern(pattern: &str, path: &str) -> bool {
    let mut pieces = pattern.split('*');
    let Some(mut rest) = pieces.next().and_then(|start| path.strip_prefix(start)) else {
        return false;
    };
    let Some(end) = pieces.next_back() else { return rest.is_empty() };
    for piece in pieces {
        let Some((_, after)) = rest.split_once(piece) else { return false };
        rest = after;
    }
    rest.ends_with(end)
}
