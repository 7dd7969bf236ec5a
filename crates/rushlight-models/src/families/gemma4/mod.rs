//! Gemma 4: Gemma 3 with larger heads where there is no window. In the small ones, each
//! layer has an embedding of its own, and the last layers use the keys and values of earlier ones.
//! A large one has experts beside each feed-forward layer.

mod network;

use std::collections::BTreeMap;
use std::sync::Arc;

use rushlight::Result;
use rushlight_gguf::Value as Key;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::decoder::{Blocks, Body, Decoder, Defaults, Ends, Settings, StoredExperts, check_heads};
use super::gemma3;
use crate::checks::{check_sizes, lacking, refuse_settings};
use crate::errors::invalid;
use crate::export::Ropes;
use crate::layers::{ExpertSettings, Layers, RopeSettings, StoredRope};
use crate::small_file::SmallFile;
use crate::{Architecture, ExpertFiles, GgufLayout, WeightMap};

const DEFAULTS: Defaults = Defaults {
    class: "Gemma4ForCausalLM",
    vocab_size: 262_144,
    num_hidden_layers: 30,
    sliding_window: Some(512),
    ..gemma3::DEFAULTS
};
const UNIFIED_DEFAULTS: Defaults = Defaults {
    class: "Gemma4UnifiedForCausalLM",
    max_position_embeddings: 262_144,
    sliding_window: Some(1024),
    ..DEFAULTS
};
const LORA_TARGETS: [&str; 8] =
    ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "gate_up_proj"];

#[derive(Deserialize)]
struct Own {
    global_head_dim: Option<usize>,
    num_global_key_value_heads: Option<usize>,
    /// By the layers' numbers, which may start with zeros. It takes the place of the two above.
    per_layer_config: Option<BTreeMap<String, BTreeMap<String, Value>>>,
    attention_k_eq_v: Option<bool>,
    num_kv_shared_layers: Option<usize>,
    use_double_wide_mlp: Option<bool>,
    vocab_size_per_layer_input: Option<usize>,
    hidden_size_per_layer_input: Option<usize>,
    enable_moe_block: Option<bool>,
    use_bidirectional_attention: Option<String>,
    rope_parameters: Option<Value>,
}

/// Each pair has the entry of the layers without a window, and then of those with one.
#[derive(Serialize)]
struct Gemma4 {
    windows: Vec<Option<usize>>,
    heads: [Heads; 2],
    ropes: [RopeSettings; 2],
    attention_bias: bool,
    /// The layers from this one on make no keys and values, and use the last of their kind.
    first_sharing: usize,
    /// The inner width of those layers' feed-forward part.
    sharing_inner: usize,
    /// The ids, and each layer's width, of the second embedding.
    per_layer_input: Option<[usize; 2]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    experts: Option<ExpertSettings>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
struct Heads {
    size: usize,
    of_keys: usize,
    /// If not, the values are the keys before their norm.
    have_own_values: bool,
}

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let own: Own = file.json()?;
    let table = [
        own.vocab_size_per_layer_input.unwrap_or(262_144),
        own.hidden_size_per_layer_input.unwrap_or(256),
    ];
    own.checked(file, DEFAULTS, (table[1] > 0).then_some(table), "Gemma4Text")
}

pub(super) fn parse_unified(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    file.json::<Own>()?.checked(file, UNIFIED_DEFAULTS, None, "Gemma4UnifiedText")
}

impl Own {
    fn checked(
        &self,
        file: &SmallFile,
        defaults: Defaults,
        per_layer_input: Option<[usize; 2]>,
        class_stem: &'static str,
    ) -> Result<Arc<dyn Architecture>> {
        let (stored, settings, ends) = gemma3::common_settings(file, defaults)?;
        refuse_settings(
            file,
            &[
                (
                    "use_bidirectional_attention: all",
                    self.use_bidirectional_attention.as_deref() == Some("all"),
                ),
                ("sliding_window: null", settings.sliding_window.is_none()),
            ],
        )?;
        if let Some([ids, width]) = per_layer_input {
            let all = (
                "hidden_size_per_layer_input × num_hidden_layers",
                width.saturating_mul(settings.layers),
            );
            check_sizes(file, &[("vocab_size_per_layer_input", ids), all])?;
        }
        let mut windows =
            stored.windows(file, &settings, |layer| !(layer + 1).is_multiple_of(6))?;
        // Whatever the config says, in `transformers` too.
        windows[settings.layers - 1] = None;

        let first_sharing = settings.layers.saturating_sub(self.num_kv_shared_layers.unwrap_or(0));
        let (own_keys, sharing) = windows.split_at(first_sharing);
        if !sharing.iter().all(|window| own_keys.contains(window)) {
            let problem = "num_kv_shared_layers leaves a type of layer with no keys to share";
            return Err(invalid(&file.path, problem));
        }
        let heads = self.heads(file, &settings, &windows)?;
        let mut global = StoredRope::of_layers(file, "full_attention")?;
        if self.rope_parameters.is_none() {
            global = global
                .or("rope_type", "proportional")
                .or("partial_rotary_factor", 0.25)
                .or("rope_theta", 1e6);
        }
        let local = StoredRope::of_layers(file, "sliding_attention")?;
        let context = settings.max_position_embeddings;
        let widening = if self.use_double_wide_mlp == Some(true) { 2 } else { 1 };
        let mut experts = None;
        if self.enable_moe_block == Some(true) {
            let stored: StoredExperts = file.json()?;
            let checked =
                stored.checked(file, [0, 0], stored.moe_intermediate_size.unwrap_or(0))?;
            // `transformers` has no balancing loss for it.
            experts = Some(ExpertSettings { balancing: None, ..checked });
        }
        let blocks = Gemma4 {
            windows,
            heads,
            ropes: [
                global.checked(heads[0].size, context)?,
                local.checked(heads[1].size, context)?,
            ],
            attention_bias: stored.attention_bias == Some(true),
            first_sharing,
            sharing_inner: widening * settings.intermediate_size,
            per_layer_input,
            experts,
        };
        Decoder {
            ends,
            class_stem,
            classifies_texts: false,
            accounts_for: &["per_layer_config"],
            ..Decoder::new(settings, blocks)
        }
        .finished()
    }

    fn heads(
        &self,
        file: &SmallFile,
        settings: &Settings,
        windows: &[Option<usize>],
    ) -> Result<[Heads; 2]> {
        let usual = Heads {
            size: settings.head_dim,
            of_keys: settings.num_key_value_heads,
            have_own_values: true,
        };
        let is_layer = |key: &str| key.parse().is_ok_and(|layer: usize| layer < windows.len());
        if let Some((key, _)) = self.per_layer_config.iter().flatten().find(|it| !is_layer(it.0)) {
            return Err(invalid(
                &file.path,
                format_args!("per_layer_config names no layer by {key:?}"),
            ));
        }
        let mut kinds = [None; 2];
        for (layer, window) in windows.iter().enumerate() {
            let mut heads = Heads {
                have_own_values: window.is_some() || self.attention_k_eq_v != Some(true),
                ..usual
            };
            if self.per_layer_config.is_none() && window.is_none() {
                heads.size = self.global_head_dim.unwrap_or(512);
                if !heads.have_own_values
                    && let Some(count) = self.num_global_key_value_heads
                {
                    heads.of_keys = count;
                }
            }
            let all = self.per_layer_config.iter().flatten();
            for (key, value) in all.filter(|it| it.0.parse() == Ok(layer)).flat_map(|it| it.1) {
                match (key.as_str(), usize::deserialize(value)) {
                    ("head_dim", Ok(size)) => heads.size = size,
                    ("num_key_value_heads", Ok(count)) => heads.of_keys = count,
                    _ => {
                        return Err(lacking(
                            file,
                            &format!("per_layer_config with {key}: {value}"),
                        ));
                    }
                }
            }
            check_heads(file, settings.num_attention_heads, heads.of_keys, heads.size)?;
            if *kinds[usize::from(window.is_some())].get_or_insert(heads) != heads {
                return Err(lacking(
                    file,
                    "per_layer_config with other heads in layers of one type",
                ));
            }
        }
        Ok(kinds.map(|heads| heads.unwrap_or(usual)))
    }
}

impl Gemma4 {
    fn heads_of(&self, layer: usize) -> Heads {
        self.heads[usize::from(self.windows[layer].is_some())]
    }

    fn inner_of(&self, layer: usize, settings: &Settings) -> usize {
        if layer < self.first_sharing { settings.intermediate_size } else { self.sharing_inner }
    }
}

impl Blocks for Gemma4 {
    fn context(&self) -> usize {
        self.ropes[0].context()
    }

    fn cache_widths(&self, _: &Settings) -> Vec<usize> {
        (0..self.first_sharing)
            .map(|layer| self.heads_of(layer))
            .map(|it| 2 * it.of_keys * it.size)
            .collect()
    }

    fn gguf(&self, settings: &Settings, ends: Ends) -> Result<GgufLayout, String> {
        let known = Ropes { by_pair: true, ..Ropes::default() };
        let mut layout = gemma3::common_gguf("gemma4", settings, ends, &self.ropes, known)?;
        layout.joins_gates = true;
        let [ids, own_width] = self.per_layer_input.unwrap_or([settings.vocab_size, 0]);
        if ids != settings.vocab_size {
            return Err("another vocab_size_per_layer_input than its vocab_size".into());
        }
        // It takes the keys to share from the last two layers that have any.
        let shares = self.first_sharing < settings.layers;
        if shares && !matches!(self.windows[..self.first_sharing], [.., Some(_), None]) {
            return Err("num_kv_shared_layers that do not follow a layer without a window".into());
        }
        if layout.tables.is_empty() {
            layout.tables.push(("rope_freqs", vec![1.0; self.heads[0].size / 2]));
        }
        let layers = || 0..settings.layers;
        layout.set(
            "feed_forward_length",
            Key::from_iter(layers().map(|layer| self.inner_of(layer, settings))),
        );
        layout.set(
            "attention.head_count_kv",
            Key::from_iter(layers().map(|layer| self.heads_of(layer).of_keys)),
        );
        layout.set(
            "attention.sliding_window_pattern",
            Key::from_iter(self.windows.iter().map(Option::is_some)),
        );
        for (key, count) in [
            ("attention.key_length", self.heads[0].size),
            ("attention.value_length", self.heads[0].size),
            ("attention.key_length_swa", self.heads[1].size),
            ("attention.value_length_swa", self.heads[1].size),
            ("attention.shared_kv_layers", settings.layers - self.first_sharing),
            ("embedding_length_per_layer_input", own_width),
        ] {
            layout.set(key, count);
        }
        if let Some(experts) = &self.experts {
            experts.add_to(&mut layout)?;
        }
        Ok(layout)
    }

    fn weight_map(&self, mut map: WeightMap) -> WeightMap {
        // The published files have these though nothing reads them, and some tools insist on them.
        for layer in self.first_sharing..self.windows.len() {
            let unread = ["k_proj", "v_proj", "k_norm", "v_norm"];
            map.carried.extend(unread.map(|name| format!("layers.{layer}.self_attn.{name}.")));
        }
        map.lora_targets = &LORA_TARGETS;
        if !(0..self.first_sharing).any(|layer| self.heads_of(layer).have_own_values) {
            map = map.without_targets(&["v_proj"]);
        }
        map = if self.experts.is_some() {
            map.with_experts(ExpertFiles::Stacked)
        } else {
            map.without_targets(&["gate_up_proj"])
        };
        WeightMap { outgrows_f16: true, lookups: &["model.embed_tokens_per_layer"], ..map }
    }

    fn defining_layers(&self, settings: &Settings) -> Vec<(&'static str, usize)> {
        let last = settings.layers - 1;
        let queries = settings.num_attention_heads * self.heads_of(last).size;
        let mut layers =
            vec![("self_attn.q_proj", queries), ("mlp.up_proj", self.inner_of(last, settings))];
        layers.extend(self.per_layer_input.map(|[_, width]| ("per_layer_input_gate", width)));
        layers
    }

    fn last_experts(&self, settings: &Settings) -> Option<(usize, String, ExpertSettings)> {
        self.experts.map(|experts| (settings.layers - 1, "experts".into(), experts))
    }

    fn further_parameters(&self, settings: &Settings) -> f64 {
        let [ids, width] = self.per_layer_input.unwrap_or_default();
        let wider = (settings.layers - self.first_sharing)
            * 3
            * (self.sharing_inner - settings.intermediate_size);
        (width * settings.layers) as f64 * ids as f64
            + wider as f64 * settings.hidden_size as f64
            + self
                .experts
                .map_or(0.0, |it| settings.layers as f64 * it.parameters(settings.hidden_size))
    }

    fn build(&self, settings: &Settings, layers: &Layers<'_>) -> Result<Box<dyn Body>> {
        Ok(Box::new(network::Gemma4Body::new(self, settings, layers)?))
    }
}
