//! The names that data sets usually give their columns.

use crate::data::table::same_name;

pub(super) type Names = &'static [&'static str];

// In these three, the first name wins over the others, which rank alike.
pub(super) const TEXT: Names = &[
    "text",
    "content",
    "sentence",
    "body",
    "document",
    "review",
    "comment",
    "message",
    "tweet",
    "utterance",
    "query",
    "article",
    "story",
    "review_text",
    "comment_text",
    "sms",
];
pub(super) const LABEL: Names =
    &["label", "labels", "category", "class", "intent", "sentiment", "target", "topic", "tag"];
pub(super) const CHAT: Names =
    &["messages", "conversations", "conversation", "chat", "dialog", "turns"];

// In these, an earlier name wins.
pub(super) const PROMPT: Names =
    &["prompt", "instruction", "question", "problem", "query", "input", "inputs", "user"];
pub(super) const RESPONSE: Names = &[
    "response",
    "completion",
    "output",
    "solution",
    "answer",
    "target",
    "targets",
    "assistant",
    "reply",
];
/// What is made from a text or a prompt, and so is the response if there is no other.
pub(super) const DERIVED: Names =
    &["summary", "highlights", "translation", "target_text", "output_text"];
/// What a response is made from, if there is no prompt and no text.
pub(super) const ORIGINAL: Names = &["input_text", "source_text", "dialogue", "source"];
/// What follows the prompt.
pub(super) const CONTEXT: Names = &["input", "context"];
/// What an instruction is about.
pub(super) const SUBJECT: Names = &["question", "problem", "query"];
pub(super) const HISTORY: Names = &["history"];
pub(super) const REASONING: Names = &[
    "reasoning_content",
    "reasoning",
    "thinking",
    "thought",
    "rationale",
    "chain_of_thought",
    "complex_cot",
    "cot",
];
/// The columns that go with a chat's messages. The first name of each is its key in the chat.
pub(super) const BESIDE_MESSAGES: [Names; 4] = [
    &["system", "system_prompt", "system_message"],
    &["tools", "functions"],
    &["documents"],
    &["chat_template_kwargs"],
];

/// The two texts of a pair, in order.
pub(super) const PAIRS: [[&str; 2]; 17] = [
    ["text", "text_pair"],
    ["sentence1", "sentence2"],
    ["sentence_a", "sentence_b"],
    ["text1", "text2"],
    ["text_a", "text_b"],
    ["question1", "question2"],
    ["premise", "hypothesis"],
    ["claim", "evidence"],
    ["question", "sentence"],
    ["question", "passage"],
    ["question", "context"],
    ["question", "answer"],
    ["query", "passage"],
    ["query", "document"],
    ["query", "doc"],
    ["query", "answer"],
    ["query", "text"],
];
/// The label, if no other column is the label.
pub(super) const VALUE: Names = &[
    "score",
    "similarity_score",
    "similarity",
    "relatedness_score",
    "relevance",
    "rating",
    "value",
    "gold_label",
    "is_duplicate",
];
/// What an answer is graded against, also beside a worked solution.
pub(super) const FINAL_ANSWER: Names = &["final_answer", "answer", "ground_truth", "expected"];
pub(super) const WORDS: Names = &["tokens", "words"];
pub(super) const TAGS: Names = &["ner_tags", "tags", "ner", "labels", "label", "pos_tags", "upos"];
pub(super) const ANCHOR: Names = &["anchor", "query", "question", "text", "sentence"];
pub(super) const POSITIVE: Names = &["positive"];

/// The better and the worse of two answers.
pub(super) const PREFERENCES: [[&str; 2]; 4] = [
    ["chosen", "rejected"],
    ["chosen_response", "rejected_response"],
    ["response_chosen", "response_rejected"],
    ["text_chosen", "text_rejected"],
];
/// Whether an answer is a good one, for KTO.
pub(super) const JUDGEMENT: Names = &["label", "kto_tag", "desirable"];

/// Further parts of an example, which a layout may leave out.
pub(super) const OTHER_PARTS: Names = &[
    "text_pair",
    "text_a",
    "text_b",
    "sentence_a",
    "sentence_b",
    "premise",
    "hypothesis",
    "passage",
    "paragraph",
    "choices",
    "options",
    "option",
    "choice",
    "a",
    "b",
    "c",
    "d",
    "code",
    "schema",
    "table",
    "evidence",
    "answers",
    "explanation",
    "chosen",
    "rejected",
];
/// No model of text reads these.
pub(super) const MEDIA: Names =
    &["image", "images", "img", "imgs", "audio", "audios", "video", "videos"];
/// What may follow one of those.
pub(super) const OF_MEDIA: Names =
    &["path", "paths", "url", "urls", "file", "files", "name", "bytes"];
/// These are part of a text to classify, but only describe a document or a chat.
pub(super) const HEADINGS: Names = &["title", "headline", "subject", "description", "aspect"];
/// Beside an answer, these say whether it is a good one.
pub(super) const VERDICT: Names = &[
    "label",
    "labels",
    "kto_tag",
    "desirable",
    "correct",
    "is_correct",
    "accepted",
    "is_good",
    "weight",
    "loss_weight",
    "train",
];
/// Beside a text, these show that a classifier was meant.
pub(super) const CLASS: Names = &["label", "labels", "class", "intent", "sentiment"];
/// What says which set a row is in.
pub(super) const SPLIT: Names = &["split", "set", "partition"];

/// What numbers the rows.
pub(super) const INDEX: Names = &["id", "idx", "index", "Unnamed: 0", "__index_level_0__"];
/// What says where a row came from, in however many words.
pub(super) const PROVENANCE: Names = &[
    "source",
    "url",
    "file",
    "filename",
    "path",
    "author",
    "publisher",
    "license",
    "licence",
    "date",
    "timestamp",
    "dataset",
    "meta",
    "metadata",
    "category",
    "topic",
    "tags",
    "label_text",
    "label_name",
];

pub(super) fn is_one_of(name: &str, usual: &[&str]) -> bool {
    usual.iter().any(|usual| same_name(name, usual))
}
