//! The names under which the families keep what is much the same network.

use crate::{ModelKind, WeightMap};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Family {
    Bert,
    Roberta,
    XlmRoberta,
    DistilBert,
    MpNet,
}

/// The paths of a block's layers, below the block.
pub(super) struct BlockNames {
    /// The list of blocks, below the prefix.
    pub list: &'static str,
    pub query: &'static str,
    pub key: &'static str,
    pub value: &'static str,
    pub attention_output: &'static str,
    pub attention_norm: &'static str,
    pub widen: &'static str,
    pub narrow: &'static str,
    pub output_norm: &'static str,
}

impl Family {
    pub(super) fn block_names(self) -> BlockNames {
        let bert = BlockNames {
            list: "encoder.layer",
            query: "attention.self.query",
            key: "attention.self.key",
            value: "attention.self.value",
            attention_output: "attention.output.dense",
            attention_norm: "attention.output.LayerNorm",
            widen: "intermediate.dense",
            narrow: "output.dense",
            output_norm: "output.LayerNorm",
        };
        match self {
            Family::Bert | Family::Roberta | Family::XlmRoberta => bert,
            Family::MpNet => BlockNames {
                query: "attention.attn.q",
                key: "attention.attn.k",
                value: "attention.attn.v",
                attention_output: "attention.attn.o",
                attention_norm: "attention.LayerNorm",
                ..bert
            },
            Family::DistilBert => BlockNames {
                list: "transformer.layer",
                query: "attention.q_lin",
                key: "attention.k_lin",
                value: "attention.v_lin",
                attention_output: "attention.out_lin",
                attention_norm: "sa_layer_norm",
                widen: "ffn.lin1",
                narrow: "ffn.lin2",
                output_norm: "output_layer_norm",
            },
        }
    }

    /// Whether it counts positions from after the padding's id, and has RoBERTa's head.
    pub(super) fn follows_roberta(self) -> bool {
        matches!(self, Family::Roberta | Family::XlmRoberta | Family::MpNet)
    }

    /// The path of the first layer of a head on whole texts.
    pub(super) fn hidden_layer(self) -> &'static str {
        match self {
            Family::Bert => "bert.pooler.dense",
            Family::DistilBert => "pre_classifier",
            _ => "classifier.dense",
        }
    }

    pub(super) fn weight_map(self, kind: ModelKind) -> WeightMap {
        let map = self.map_of_text_classifier();
        let (head, output): (&[_], _) = match kind {
            ModelKind::TextClassifier => return map,
            ModelKind::TokenClassifier => (&["classifier"], "classifier"),
            _ => (&[], ""),
        };
        // The bare networks of `transformers` have a pooler.
        let unused: &[_] = match self {
            _ if kind != ModelKind::Embedder => &[],
            Family::Bert => &["bert.pooler"],
            Family::Roberta | Family::XlmRoberta => &["roberta.pooler"],
            Family::MpNet => &["mpnet.pooler"],
            Family::DistilBert => &[],
        };
        let other_heads: &[_] = match unused {
            [] => &["cls.", "lm_head.", "vocab_", "qa_outputs.", "pooler."],
            _ => &["cls.", "lm_head.", "qa_outputs."],
        };
        WeightMap { head, output, unused, other_heads, ..map }
    }

    fn map_of_text_classifier(self) -> WeightMap {
        let bert = WeightMap {
            class: "BertForSequenceClassification",
            prefix: "bert.",
            ignored: &["embeddings.position_ids", "embeddings.token_type_ids"],
            other_heads: &["cls.", "qa_outputs."],
            head: &["bert.pooler", "classifier"],
            output: "classifier",
            lora_targets: &["query", "key", "value", "intermediate.dense", "output.dense"],
            ..WeightMap::default()
        };
        let roberta = WeightMap {
            class: "RobertaForSequenceClassification",
            prefix: "roberta.",
            other_heads: &["lm_head.", "pooler.", "qa_outputs."],
            head: &["classifier"],
            output: "classifier.out_proj",
            ..bert.clone()
        };
        match self {
            Family::Bert => bert,
            Family::Roberta => roberta,
            Family::XlmRoberta => {
                WeightMap { class: "XLMRobertaForSequenceClassification", ..roberta }
            }
            Family::MpNet => WeightMap {
                class: "MPNetForSequenceClassification",
                prefix: "mpnet.",
                lora_targets: &["q", "k", "v", "o", "intermediate.dense", "output.dense"],
                ..roberta
            },
            Family::DistilBert => WeightMap {
                class: "DistilBertForSequenceClassification",
                prefix: "distilbert.",
                other_heads: &["vocab_", "qa_outputs."],
                head: &["pre_classifier", "classifier"],
                lora_targets: &["q_lin", "k_lin", "v_lin", "out_lin", "lin1", "lin2"],
                ..bert
            },
        }
    }
}
