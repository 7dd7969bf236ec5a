//! What files call the matrices of experts.
//!
//! In a model they are `experts.gate_up_proj.weight` and `experts.down_proj.weight`, each
//! `[experts, outputs, inputs]`. `transformers` has the same in memory without the last name.

/// How a family's files keep its experts. Stacked ones and those that are apart are read in any family.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum ExpertFiles {
    /// As `transformers` has them in memory.
    Stacked,
    /// The same with the inputs before the outputs.
    InputsFirst,
    /// Each expert has a `gate_proj`, an `up_proj` and a `down_proj` under its number.
    Apart,
    /// Stacked, under Granite's names.
    Granite,
}

pub(crate) const STACKS: [&str; 2] = ["experts.gate_up_proj.weight", "experts.down_proj.weight"];
/// The matrices that each expert has in them.
const PARTS: [&[&str]; 2] = [&["gate_proj", "up_proj"], &["down_proj"]];
const OF_GRANITE: [(&str, &str); 3] = [
    ("moe.experts.gate_up_proj.weight", "moe.input_linear.weight"),
    ("moe.experts.down_proj.weight", "moe.output_linear.weight"),
    ("moe.router.weight", "moe.router.layer.weight"),
];

pub(crate) fn is_stack(name: &str) -> bool {
    STACKS.iter().any(|stack| name.ends_with(stack))
}

pub(super) fn is_of_one_expert(name: &str) -> bool {
    name.split_once(".experts.")
        .is_some_and(|(_, rest)| rest.starts_with(|it: char| it.is_ascii_digit()))
}

/// What the parameter is called whose name in any file is `name`.
pub(super) fn own_name(name: String) -> String {
    let longer = format!("{name}.weight");
    if is_stack(&longer) {
        longer
    } else {
        OF_GRANITE.iter().fold(name, |name, (own, old)| name.replace(old, own))
    }
}

impl ExpertFiles {
    /// What a saved model calls the parameter `name`, unless it is [in parts](parts_of) there.
    pub(super) fn stored_name(self, name: String) -> String {
        match self {
            Self::Granite => {
                OF_GRANITE.iter().fold(name, |name, (own, old)| name.replace(own, old))
            }
            _ if is_stack(&name) => name.trim_end_matches(".weight").to_owned(),
            _ => name,
        }
    }
}

/// The names of the matrices that lie end to end in the stack `name` of `count` experts. It is empty for any other name.
pub(crate) fn parts_of(name: &str, count: usize) -> Vec<String> {
    let Some((start, parts)) = STACKS
        .iter()
        .zip(PARTS)
        .find_map(|(stack, parts)| Some((name.strip_suffix(stack)?, parts)))
    else {
        return Vec::new();
    };
    let of_expert =
        |expert| parts.iter().map(move |part| format!("{start}experts.{expert}.{part}.weight"));
    (0..count).flat_map(of_expert).collect()
}

/// The stack of which `name` is the first part.
pub(super) fn stack_that_starts_with(name: &str) -> Option<String> {
    let of_stack = |(stack, parts): (&&str, &[&str])| {
        name.strip_suffix(&format!("experts.0.{}.weight", parts[0]))
            .map(|start| format!("{start}{stack}"))
    };
    STACKS.iter().zip(PARTS).find_map(of_stack)
}

/// What `peft` calls the `factor` of an adapter on experts, among `all` that are trained. It wraps their
/// module once for each stack, so the first stack's factors lie deeper if there are two.
pub(crate) fn peft_name(factor: &str, all: &[&str]) -> String {
    let has_second = all.contains(&&*factor.replace("experts.gate_up_proj.", "experts.down_proj."));
    let first = if has_second { "experts.base_layer.lora_" } else { "experts.lora_" };
    factor
        .replace("experts.gate_up_proj.lora_", first)
        .replace("experts.down_proj.lora_", "experts.lora_")
}
