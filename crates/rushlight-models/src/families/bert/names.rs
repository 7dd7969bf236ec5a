//! The names under which the three families keep what is much the same network.

use crate::WeightMap;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Family {
    Bert,
    Roberta,
    DistilBert,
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
        match self {
            Family::Bert | Family::Roberta => BlockNames {
                list: "encoder.layer",
                query: "attention.self.query",
                key: "attention.self.key",
                value: "attention.self.value",
                attention_output: "attention.output.dense",
                attention_norm: "attention.output.LayerNorm",
                widen: "intermediate.dense",
                narrow: "output.dense",
                output_norm: "output.LayerNorm",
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

    /// The path of the head's first layer.
    pub(super) fn pooler(self) -> &'static str {
        match self {
            Family::Bert => "bert.pooler.dense",
            Family::Roberta => "classifier.dense",
            Family::DistilBert => "pre_classifier",
        }
    }

    pub(super) fn weight_map(self) -> WeightMap {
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
        match self {
            Family::Bert => bert,
            Family::Roberta => WeightMap {
                class: "RobertaForSequenceClassification",
                prefix: "roberta.",
                other_heads: &["lm_head.", "pooler.", "qa_outputs."],
                head: &["classifier"],
                output: "classifier.out_proj",
                ..bert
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
