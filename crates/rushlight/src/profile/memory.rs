//! What is alive at the moment when a run needs the most memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use rushlight_ir::graph::Op;
use rushlight_ir::plan::Temporary;

use super::Run;
use super::labels::Label;
use super::modules::without_numbers;

#[derive(Clone)]
pub(super) struct Peak {
    /// All that the device held for the run.
    pub bytes: usize,
    /// The step at which the most temporaries are alive.
    pub during: Option<String>,
    /// The largest first.
    pub tensors: Vec<Alike>,
}

/// Tensors of one size and origin, such as one from each layer.
#[derive(Clone)]
pub(super) struct Alike {
    pub bytes: usize,
    pub count: usize,
    pub origin: String,
}

impl Peak {
    pub fn bytes_of(run: &Run) -> usize {
        run.outside_arenas + run.program.plan().arenas.iter().sum::<usize>()
    }

    /// `paths` has the parameter behind each input.
    pub fn of(run: &Run, labels: &[Arc<Label>], paths: &[Option<&str>]) -> Peak {
        let (nodes, temporaries) = (&run.graph.nodes, &run.program.plan().temporaries);
        let alive = |step| temporaries.iter().filter(move |t| (t.first..=t.last).contains(&step));
        let fullest = (0..labels.len())
            .max_by_key(|&step| alive(step).map(|temporary| temporary.bytes).sum::<usize>());

        let mut counts: BTreeMap<(Reverse<usize>, String), usize> = BTreeMap::new();
        let mut add = |bytes, origin| *counts.entry((Reverse(bytes), origin)).or_default() += 1;
        for &Temporary { bytes, first, .. } in fullest.into_iter().flat_map(alive) {
            let Label { name, module, .. } = &*labels[first];
            let preposition = if module.is_empty() { "" } else { " in " };
            add(bytes, format!("from {name}{preposition}{}", without_numbers(module)));
        }
        for (id, node) in nodes.iter().enumerate() {
            let role = match node.op {
                Op::Input(input) => match paths[input] {
                    Some(path) => without_numbers(path),
                    None if run.graph.inputs[input].is_variable => "a variable".into(),
                    None => "an input".into(),
                },
                _ if run.graph.outputs.contains(&id) => format!("the result of {}", node.source),
                _ => continue,
            };
            let bytes = node.numel() * node.dtype.size();
            add(bytes, format!("{role} [{} {:?}]", node.dtype, node.shape));
        }
        let alike = |((Reverse(bytes), origin), count)| Alike { bytes, count, origin };
        Peak {
            bytes: Peak::bytes_of(run),
            during: fullest.map(|step| labels[step].name.clone()),
            tensors: counts.into_iter().map(alike).collect(),
        }
    }
}
