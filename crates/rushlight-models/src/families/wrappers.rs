//! Multimodal checkpoints, of which Rushlight runs the text model and carries the rest over untouched.

use std::sync::Arc;

use rushlight::Result;
use serde_json::{Map, Value};

use super::Family;
use crate::errors::invalid;
use crate::layers::Layers;
use crate::small_file::{SmallFile, pretty};
use crate::{Architecture, GgufLayout, ModelKind, Nesting, Network, Sizes, WeightMap};

pub(crate) const TEXT_CONFIG: &str = "text_config";

pub(super) struct Wrapper {
    pub model_type: &'static str,
    class: &'static str,
    /// The `model_type` of a text config that names none.
    text_type: &'static str,
    nesting: Nesting,
}

pub(super) const WRAPPERS: &[Wrapper] = &[
    wrapper("gemma3", "Gemma3ForConditionalGeneration", "gemma3_text", Nesting::Beside),
    wrapper("gemma4", "Gemma4ForConditionalGeneration", "gemma4_text", Nesting::Within),
    wrapper(
        "gemma4_unified",
        "Gemma4UnifiedForConditionalGeneration",
        "gemma4_unified_text",
        Nesting::Within,
    ),
    wrapper("mistral3", "Mistral3ForConditionalGeneration", "mistral", Nesting::Beside),
    wrapper("qwen3_vl", "Qwen3VLForConditionalGeneration", "qwen3_vl_text", Nesting::Within),
    wrapper("qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5_text", Nesting::Within),
    wrapper(
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe_text",
        Nesting::Within,
    ),
    wrapper("lfm2_vl", "Lfm2VlForConditionalGeneration", "lfm2", Nesting::Within),
];

const fn wrapper(
    model_type: &'static str,
    class: &'static str,
    text_type: &'static str,
    nesting: Nesting,
) -> Wrapper {
    Wrapper { model_type, class, text_type, nesting }
}

impl Wrapper {
    /// Some configs give the text model's type in the place of their own.
    pub fn of(model_type: &str, config: &Map<String, Value>) -> Option<&'static Self> {
        let names_class = |class: &str| {
            config.contains_key(TEXT_CONFIG)
                && config.get("architectures").is_some_and(|classes| classes[0] == class)
        };
        WRAPPERS.iter().find(|it| it.model_type == model_type || names_class(it.class))
    }

    /// The architecture, and its text model's config.
    pub fn parse(
        &'static self,
        file: &SmallFile,
        config: &Map<String, Value>,
        own: &[Family<'_>],
    ) -> Result<(Arc<dyn Architecture>, SmallFile)> {
        let Some(mut text) = config.get(TEXT_CONFIG).and_then(Value::as_object).cloned() else {
            return Err(invalid(
                &file.path,
                format_args!("{TEXT_CONFIG} must be an object with the text model's settings"),
            ));
        };
        // The head belongs to the wrapper.
        for key in ["tie_word_embeddings", "tie_embedding"] {
            if let Some(ties) = config.get(key).filter(|it| !it.is_null()) {
                text.remove("tie_embedding");
                text.insert("tie_word_embeddings".into(), ties.clone());
            }
        }
        let text_type =
            text.get("model_type").and_then(Value::as_str).unwrap_or(self.text_type).to_owned();
        let path = format!("{}, in its {TEXT_CONFIG}", file.path.display()).into();
        let text_file = SmallFile { name: file.name, path, bytes: pretty(&text.into()) };
        let text = super::parse_plain(&text_file, &text_type, own)?;
        if text.kind() != ModelKind::CausalLm || text.weight_map().prefix != "model." {
            return Err(invalid(
                &text_file.path,
                format_args!("a {} cannot hold a {text_type}", self.model_type),
            ));
        }
        Ok((Arc::new(Wrapped { wrapper: self, text }), text_file))
    }
}

/// Its parameters have the names that the text model has alone.
struct Wrapped {
    wrapper: &'static Wrapper,
    text: Arc<dyn Architecture>,
}

impl Architecture for Wrapped {
    fn sizes(&self) -> Sizes {
        self.text.sizes()
    }

    fn cache_widths(&self) -> Vec<usize> {
        self.text.cache_widths()
    }

    fn state_sizes(&self) -> Vec<usize> {
        self.text.state_sizes()
    }

    fn rereads_past(&self) -> Option<usize> {
        self.text.rereads_past()
    }

    fn class_as(&self, _: ModelKind) -> Option<String> {
        None
    }

    fn accounts_for(&self) -> &'static [&'static str] {
        self.text.accounts_for()
    }

    fn gguf(&self) -> Result<GgufLayout, String> {
        self.text.gguf()
    }

    fn weight_map(&self) -> WeightMap {
        WeightMap {
            class: self.wrapper.class,
            nesting: Some(self.wrapper.nesting),
            ..self.text.weight_map()
        }
    }

    fn describe(&self) -> Value {
        self.text.describe()
    }

    fn parameter_estimate(&self) -> f64 {
        self.text.parameter_estimate()
    }

    fn defining_shapes(&self) -> Vec<(String, Vec<usize>)> {
        self.text.defining_shapes()
    }

    fn initial_spread(&self, name: &str) -> f64 {
        self.text.initial_spread(name)
    }

    fn build(&self, layers: &Layers<'_>) -> Result<Network> {
        self.text.build(layers)
    }
}
