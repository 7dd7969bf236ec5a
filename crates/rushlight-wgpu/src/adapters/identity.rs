//! What an adapter is: its maker, its kind, and whether another adapter is the same card.

use rushlight_ir::backend::DeviceInfo;
use wgpu::{AdapterInfo, DeviceType};

/// Each maker with its PCI ids and the words that only its products have in their names.
const VENDORS: [(&str, &[u32], &[&str]); 7] = [
    ("NVIDIA", &[0x10de], &["nvidia", "geforce", "quadro"]),
    ("AMD", &[0x1002, 0x1022], &["amd", "ati", "radeon"]),
    ("Intel", &[0x8086], &["intel"]),
    ("Apple", &[0x106b], &["apple"]),
    // Windows on Arm reports the ACPI id, "QCOM".
    ("Qualcomm", &[0x5143, 0x17cb, 0x4d4f_4351], &["qualcomm", "adreno"]),
    ("Arm", &[0x13b5], &["arm", "mali", "immortalis"]),
    ("Microsoft", &[0x1414], &["microsoft"]),
];

/// OpenGL has no way to say that it runs on the CPU, other than by name.
const SOFTWARE_WORDS: [&str; 4] = ["llvmpipe", "lavapipe", "softpipe", "swiftshader"];

/// Sorts of adapter, the best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Discrete,
    Integrated,
    Virtual,
    /// Browsers never tell, and OpenGL seldom does.
    Unknown,
    Software,
}

impl Kind {
    pub fn of(adapter: &AdapterInfo) -> Kind {
        if words(&adapter.name).any(|word| SOFTWARE_WORDS.contains(&word.as_str())) {
            return Kind::Software;
        }
        match adapter.device_type {
            DeviceType::DiscreteGpu => Kind::Discrete,
            DeviceType::IntegratedGpu => Kind::Integrated,
            DeviceType::VirtualGpu => Kind::Virtual,
            DeviceType::Other => Kind::Unknown,
            DeviceType::Cpu => Kind::Software,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Kind::Discrete => "discrete",
            Kind::Integrated => "integrated",
            Kind::Virtual => "virtual",
            Kind::Unknown => "unknown",
            Kind::Software => "software",
        }
    }
}

/// Describes `adapter` as the device `id`.
pub fn describe(id: String, adapter: &AdapterInfo) -> DeviceInfo {
    // Browsers hide the name, since it would help to track their users.
    let name = adapter.name.trim();
    DeviceInfo {
        id,
        other_ids: Vec::new(),
        name: if name.is_empty() { "unnamed adapter" } else { name }.to_owned(),
        backend: "wgpu",
        vendor: vendor(adapter).map(String::from),
        kind: Kind::of(adapter).name(),
        memory_bytes: None,
        fast_bf16: false,
        compute_capability: None,
    }
}

fn vendor(adapter: &AdapterInfo) -> Option<&'static str> {
    let by_id = VENDORS.iter().find(|(_, ids, _)| ids.contains(&adapter.vendor));
    let by_word = |word: String| VENDORS.iter().find(|(.., words)| words.contains(&word.as_str()));
    by_id.or_else(|| words(&adapter.name).find_map(by_word)).map(|(name, ..)| *name)
}

/// Whether both are the same product, though perhaps two cards of it.
pub fn same_model(a: &AdapterInfo, b: &AdapterInfo) -> bool {
    if a.device != 0 && b.device != 0 {
        return (a.vendor, a.device) == (b.vendor, b.device);
    }
    let model = model_words(&a.name);
    !model.is_empty() && model == model_words(&b.name)
}

/// Whether both are known to sit at the same place on the PCI bus.
pub fn same_slot(a: &AdapterInfo, b: &AdapterInfo) -> bool {
    !a.device_pci_bus_id.is_empty() && a.device_pci_bus_id == b.device_pci_bus_id
}

/// A name without what drivers add to it, as in "Mesa Intel(R) Graphics (ADL GT2)" or
/// "NVIDIA T4/PCIe/SSE2".
fn model_words(name: &str) -> Vec<String> {
    let mut depth = 0usize;
    let outside_brackets = name.chars().map(|character| {
        match character {
            '(' => depth += 1,
            ')' => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth == 0 { character } else { ' ' }
    });
    let model: String = outside_brackets.take_while(|&character| character != '/').collect();
    words(&model).filter(|word| word != "mesa").collect()
}

fn words(name: &str) -> impl Iterator<Item = String> {
    let words = name.split(|character: char| !character.is_alphanumeric());
    words.filter(|word| !word.is_empty()).map(str::to_lowercase)
}
