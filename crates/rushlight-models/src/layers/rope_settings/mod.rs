//! The frequencies of rotary positions, and the ways of stretching them over a longer context.

mod gguf;

use std::f64::consts::TAU;

use rushlight::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::checks::lacking;
use crate::errors::invalid;
use crate::small_file::SmallFile;

#[derive(Clone, Serialize)]
pub(crate) struct RopeSettings {
    theta: f64,
    /// The part of a head that is turned.
    head_dim: usize,
    max_position_embeddings: usize,
    scaling: Scaling,
}

/// `original` is the context that the model was first trained for.
#[derive(Clone, Deserialize, Serialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
enum Scaling {
    Default {},
    Linear {
        factor: f64,
    },
    Dynamic {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        #[serde(rename = "original_max_position_embeddings")]
        original: f64,
    },
    Yarn(Yarn),
    /// The slowest pairs stand still.
    Proportional {
        factor: Option<f64>,
        partial_rotary_factor: Option<f64>,
    },
    LongRope {
        short_factor: Vec<f64>,
        long_factor: Vec<f64>,
        factor: Option<f64>,
        attention_factor: Option<f64>,
        #[serde(rename = "original_max_position_embeddings")]
        original: f64,
    },
}

#[derive(Clone, Deserialize, Serialize)]
struct Yarn {
    factor: Option<f64>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
    #[serde(rename = "original_max_position_embeddings")]
    original: f64,
}

const KINDS: [&str; 7] =
    ["default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"];
const ORIGINAL: &str = "original_max_position_embeddings";
const SHARE: &str = "partial_rotary_factor";

type Object = Map<String, Value>;

/// A config's rotary settings as one object, in the form of `rope_parameters` in version 5 of
/// `transformers`. A family fills in its own defaults before they are checked.
pub(crate) struct StoredRope<'a> {
    file: &'a SmallFile,
    /// Where the config has them.
    key: String,
    pub own: Object,
}

/// A null counts as absent.
fn given(object: &Object, key: &str) -> Option<Value> {
    object.get(key).cloned().filter(|it| !it.is_null())
}

impl<'a> StoredRope<'a> {
    fn new(file: &'a SmallFile, key: String, own: Option<Value>) -> Result<Self> {
        let Value::Object(mut own) = own.unwrap_or(json!({})) else {
            return Err(invalid(&file.path, format_args!("{key}: it must be an object")));
        };
        own.retain(|_, value| !value.is_null());
        if own.values().any(Value::is_object) {
            return Err(lacking(file, &format!("{key} for each type of layer")));
        }
        Ok(Self { file, key, own })
    }

    /// Reads `rope_scaling` or `rope_parameters`, with what older configs have beside them.
    pub fn of_all_layers(file: &'a SmallFile) -> Result<Self> {
        let config: Object = file.json()?;
        let key = if given(&config, "rope_scaling").is_some() {
            "rope_scaling"
        } else {
            "rope_parameters"
        };
        let mut stored = Self::new(file, key.into(), given(&config, key))?;
        stored.own.extend(given(&config, ORIGINAL).map(|value| (ORIGINAL.into(), value)));
        for key in ["rope_theta", SHARE] {
            stored = stored.or(key, given(&config, key));
        }
        Ok(stored)
    }

    /// Reads the entry of `rope_parameters` for one type of layer.
    pub fn of_layers(file: &'a SmallFile, layer_type: &str) -> Result<Self> {
        let all = given(&file.json()?, "rope_parameters").unwrap_or(json!({}));
        let is_entry = |value: &Value| value.is_object() || value.is_null();
        let Some(all) = all.as_object().filter(|all| all.values().all(is_entry)) else {
            return Err(invalid(
                &file.path,
                "rope_parameters must have an object for each type of layer",
            ));
        };
        Self::new(file, format!("rope_parameters.{layer_type}"), given(all, layer_type))
    }

    /// Gives `key` a value, unless it has one.
    pub fn or(mut self, key: &str, value: impl Into<Value>) -> Self {
        let value = value.into();
        if !value.is_null() {
            self.own.entry(key).or_insert(value);
        }
        self
    }

    pub fn kind(&self) -> Value {
        given(&self.own, "rope_type").or(given(&self.own, "type")).unwrap_or(json!("default"))
    }

    /// The context that the model was first trained for.
    pub fn original_context(&self) -> Option<usize> {
        self.own.get(ORIGINAL)?.as_f64().map(|length| length as usize)
    }

    /// The settings of a family that turns the share `partial_rotary_factor` of each head.
    pub fn checked_partial(
        mut self,
        head_dim: usize,
        max_position_embeddings: usize,
    ) -> Result<RopeSettings> {
        let share = self.own.remove(SHARE).map_or(Some(1.0), |share| share.as_f64());
        let turned = share.map(|share| (head_dim as f64 * share) as usize);
        match turned.filter(|turned| (2..=head_dim).contains(turned) && turned.is_multiple_of(2)) {
            Some(turned) => self.checked(turned, max_position_embeddings),
            None => Err(invalid(
                &self.file.path,
                format_args!("{SHARE} must select whole pairs of a head's {head_dim} numbers"),
            )),
        }
    }

    pub fn checked(self, head_dim: usize, max_position_embeddings: usize) -> Result<RopeSettings> {
        let (kind, Self { file, key, mut own }) = (self.kind(), self);
        let wrong =
            |problem: &dyn std::fmt::Display| invalid(&file.path, format_args!("{key}: {problem}"));
        if kind != "proportional" && own.get(SHARE).is_some_and(|share| share.as_f64() != Some(1.0))
        {
            return Err(lacking(file, SHARE));
        }
        let theta = own.get("rope_theta").map_or(Some(10_000.0), Value::as_f64);
        let Some(theta) = theta.filter(|&theta| theta > 1.0) else {
            return Err(invalid(&file.path, "rope_theta must be a number above 1"));
        };
        if !KINDS.iter().any(|known| kind == *known) {
            return Err(lacking(file, &format!("{key} with the rope_type {kind}")));
        }
        own.entry(ORIGINAL).or_insert(json!(max_position_embeddings));
        own.insert("rope_type".into(), kind);
        let scaling = Scaling::deserialize(Value::Object(own)).map_err(|error| wrong(&error))?;

        let settings = RopeSettings { theta, head_dim, max_position_embeddings, scaling };
        for length in [1, settings.context()] {
            let mut numbers = settings.frequencies(length);
            if numbers.len() != head_dim / 2 {
                return Err(wrong(
                    &"short_factor and long_factor need an entry for each pair in a head",
                ));
            }
            if matches!(settings.scaling, Scaling::Proportional { .. }) {
                numbers.truncate(1);
            }
            numbers.push(settings.amplitude());
            if !numbers.iter().all(|number| number.is_finite() && *number > 0.0) {
                return Err(wrong(&"its factors must be above 0"));
            }
        }
        Ok(settings)
    }
}

impl RopeSettings {
    pub(super) fn plain(theta: f64, head_dim: usize) -> Self {
        Self { theta, head_dim, max_position_embeddings: usize::MAX, scaling: Scaling::Default {} }
    }

    /// The most positions that the angles are meant for.
    pub fn context(&self) -> usize {
        let declared = self.max_position_embeddings;
        let stretched = match &self.scaling {
            Scaling::Dynamic { factor } => factor * declared as f64,
            Scaling::Yarn(yarn) => self.stretch(yarn.factor, yarn.original) * yarn.original,
            _ => 0.0,
        };
        declared.max(stretched as u32 as usize)
    }

    fn stretch(&self, factor: Option<f64>, original: f64) -> f64 {
        factor.unwrap_or(self.max_position_embeddings as f64 / original)
    }

    /// Whether a text of `length` tokens has other frequencies than the shortest.
    pub(super) fn stretches_for(&self, length: usize) -> bool {
        match self.scaling {
            Scaling::Dynamic { .. } => length > self.max_position_embeddings,
            Scaling::LongRope { original, .. } => length as f64 > original,
            _ => false,
        }
    }

    /// The angle per position of each pair, for a text of `length` tokens.
    pub(super) fn frequencies(&self, length: usize) -> Vec<f64> {
        let size = self.head_dim as f64;
        let pairs = || (0..self.head_dim / 2).map(|pair| pair as f64);
        let of_base = |base: f64| pairs().map(move |pair| base.powf(-2.0 * pair / size));
        let plain = of_base(self.theta);
        // `share` is how much of the slowing by `factor` a pair gets.
        let slowed = |frequency: f64, factor: f64, share: f64| {
            let share = share.clamp(0.0, 1.0);
            frequency * (1.0 - share + share / factor)
        };
        match &self.scaling {
            Scaling::Default {} => plain.collect(),
            Scaling::Linear { factor } => plain.map(|frequency| frequency / factor).collect(),
            Scaling::Dynamic { factor } => {
                let excess = (length as f64 / self.max_position_embeddings as f64 - 1.0).max(0.0);
                of_base(self.theta * (1.0 + factor * excess).powf(size / (size - 2.0))).collect()
            }
            Scaling::Llama3 { factor, low_freq_factor: low, high_freq_factor: high, original } => {
                let share = |frequency: f64| (high - original * frequency / TAU) / (high - low);
                plain.map(|frequency| slowed(frequency, *factor, share(frequency))).collect()
            }
            Scaling::Yarn(yarn) => {
                let (first, last) = yarn.blended_pairs(self.theta, size);
                let factor = self.stretch(yarn.factor, yarn.original);
                let share = |pair: f64| (pair - first) / (last - first);
                plain.zip(pairs()).map(|(it, pair)| slowed(it, factor, share(pair))).collect()
            }
            Scaling::Proportional { factor, partial_rotary_factor: share } => {
                let turning = (share.unwrap_or(1.0) * size / 2.0).floor();
                let of_pair =
                    |(it, pair)| if pair < turning { it / factor.unwrap_or(1.0) } else { 0.0 };
                plain.zip(pairs()).map(of_pair).collect()
            }
            Scaling::LongRope { short_factor, long_factor, original, .. } => {
                let factors = if length as f64 > *original { long_factor } else { short_factor };
                plain.zip(factors).map(|(frequency, factor)| frequency / factor).collect()
            }
        }
    }

    /// The factor on every cosine and sine.
    pub(super) fn amplitude(&self) -> f64 {
        match &self.scaling {
            Scaling::Yarn(yarn) => yarn.attention_factor.unwrap_or_else(|| {
                let growth = 0.1 * self.stretch(yarn.factor, yarn.original).max(1.0).ln();
                match (nonzero(yarn.mscale), nonzero(yarn.mscale_all_dim)) {
                    (Some(own), Some(all)) => (1.0 + growth * own) / (1.0 + growth * all),
                    _ => 1.0 + growth,
                }
            }),
            Scaling::LongRope { factor, attention_factor, original, .. } => attention_factor
                .unwrap_or((1.0 + self.stretch(*factor, *original).max(1.0).log(*original)).sqrt()),
            _ => 1.0,
        }
    }
}

impl Yarn {
    /// The pairs before the first keep their speed, and those after the last are slowed in full.
    fn blended_pairs(&self, theta: f64, size: f64) -> (f64, f64) {
        let turning = |turns: f64| size / 2.0 * (self.original / (turns * TAU)).log(theta);
        let mut first = turning(nonzero(self.beta_fast).unwrap_or(32.0));
        let mut last = turning(nonzero(self.beta_slow).unwrap_or(1.0));
        if self.truncate != Some(false) {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(size - 1.0));
        (first, if first == last { last + 0.001 } else { last })
    }
}

fn nonzero(number: Option<f64>) -> Option<f64> {
    number.filter(|&number| number != 0.0)
}
