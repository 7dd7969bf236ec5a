//! Any language model as a classifier or an embedder, in the place of its own head.

use std::sync::Arc;

use rushlight::nn::{Dropout, Module, Visitor};
use rushlight::{Result, Tensor};

use crate::heads::{Head, LabelHead, Pooling};
use crate::layers::Layers;
use crate::{Architecture, Backbone, ModelKind, Network, Pass, Sizes, Tokens, WeightMap};

const OUTPUT: &str = "score";

struct Headed {
    decoder: Arc<dyn Architecture>,
    kind: ModelKind,
}

struct HeadedNetwork {
    decoder: Box<dyn Backbone>,
    head: Option<LabelHead>,
}

/// `decoder` as a model of `kind`, if it can be one.
pub(crate) fn on(
    decoder: &Arc<dyn Architecture>,
    kind: ModelKind,
) -> Option<Arc<dyn Architecture>> {
    match kind {
        ModelKind::TextClassifier | ModelKind::Embedder => {
            Some(Arc::new(Headed { decoder: decoder.clone(), kind }))
        }
        _ => None,
    }
}

impl Architecture for Headed {
    fn kind(&self) -> ModelKind {
        self.kind
    }

    fn sizes(&self) -> Sizes {
        self.decoder.sizes()
    }

    fn weight_map(&self) -> WeightMap {
        let own = self.decoder.weight_map();
        let bare = WeightMap { other_heads: &["lm_head."], tables: None, is_tied: false, ..own };
        if self.kind.has_labels() {
            WeightMap { head: &[OUTPUT], output: OUTPUT, ..bare }
        } else {
            bare
        }
    }

    fn describe(&self) -> serde_json::Value {
        self.decoder.describe()
    }

    fn parameter_estimate(&self) -> f64 {
        self.decoder.parameter_estimate()
    }

    fn defining_shapes(&self) -> Vec<(String, Vec<usize>)> {
        self.decoder.defining_shapes()
    }

    fn initial_spread(&self, name: &str) -> f64 {
        self.decoder.initial_spread(name)
    }

    fn build(&self, layers: &Layers<'_>) -> Result<Network> {
        let Network::Tokens(decoder) = self.decoder.build(layers)? else {
            unreachable!("a language model reads tokens")
        };
        let mut head = None;
        if self.kind.has_labels() {
            let output = layers.linear(self.sizes().width, layers.labels, false)?;
            let dropout = Dropout::new(0.0);
            head = Some(LabelHead { pooling: Pooling::Last, hidden: None, dropout, output });
        }
        Ok(Network::Tokens(Box::new(HeadedNetwork { decoder, head })))
    }
}

impl Module for HeadedNetwork {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.decoder.visit(visitor);
        if let Some(head) = &self.head {
            visitor.field(OUTPUT, &head.output);
        }
    }
}

impl Backbone for HeadedNetwork {
    fn states(&self, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        self.decoder.states(tokens, pass)
    }

    fn head(&self) -> Head<'_> {
        self.head.as_ref().map_or(Head::None, Head::Labels)
    }
}
