//! Any bytes as a data file in a text format are read or refused.

#![no_main]

use rushlight_fuzz::{allow, preview, settings, start_from};
use rushlight_train::{Grader, Task};

const ENCODINGS: [&str; 5] = ["windows-1250", "shift_jis", "utf-16le", "iso-2022-jp", "gb18030"];
const GRADERS: [Grader; 4] = [Grader::Number, Grader::Json, Grader::Exact, Grader::Contains];
/// Each with the model that takes it.
const FILES: [(&str, &str, &str); 20] = [
    ("bert", "a.csv", "Tickets\ntext,label\n\"a, \"\"b\"\"\nc\",yes\r\nd,no\n"),
    ("bert", "a.tsv", "sentence1\tsentence2\tscore\na\t\"b\t0,5\nc\td\t1e3\n"),
    ("bert", "a.csv", "text;labels\na;['x', u\"y\\n\\x41\\u00e9\\U0001F600\"]\nb;['x' 'z']\n"),
    ("bert", "a.csv", "tokens,ner_tags\n\"array(['a', 'b'], dtype=object)\",[0 1]\n"),
    (
        "llama",
        "a.csv",
        "messages\n\"[{'role': 'user', 'content': 'q', 'a': (None, True, -1.5)}\n {'role': 'assistant', 'content': 'it\\'s'}]\"\n",
    ),
    (
        "bert",
        "a.jsonl",
        "{\"text\": \"a\\ud83d\\ude00\", \"label\": 1, \"b\": NaN}\n{\"text\": \"b\", \"label\": 0}",
    ),
    ("bert", "a.json", r#"[{"text": "a", "label": true}, {"text": "b", "label": -Infinity}]"#),
    (
        "bert",
        "a.json",
        r#"{"schema": {"fields": []}, "data": [{"text": "a", "label": 1}, {"text": "b", "label": 0}]}"#,
    ),
    ("bert", "a.json", r#"{"text": ["a", "b"], "label": [1, 0]}"#),
    ("bert", "a.json", r#"{"text": {"0": "a", "1": "b"}, "label": {"0": 1, "1": 0}}"#),
    ("bert", "a.json", r#"{"0": {"text": "a", "label": 1}, "1": {"text": "b", "label": 0}}"#),
    (
        "bert",
        "a.json",
        r#"{"columns": ["text", "label"], "index": [0, 1], "data": [["a", 1], ["b", 0]]}"#,
    ),
    ("llama", "a.json", r#"[["a b"], ["c d"]]"#),
    ("bert", "a.conll", "-DOCSTART- -X- O\n\nAnn NNP B-PER\nLee NNP I-PER\n\n# c\nis VB O\n"),
    (
        "bert",
        "a.conllu",
        "# text = a\n1-2\tab\t_\t_\t_\t_\t_\t_\t_\t_\n1\ta\ta\tDET\t_\t_\t2\tdet\t_\t_\n2\tb\tb\tNOUN\t_\t_\t0\troot\t_\t_\n",
    ),
    ("bert", "a.txt", "Ann B-PER\nis O\n\nLee B-PER\nwas O\n"),
    ("llama", "a.txt", "\u{feff}Some text, é.\r\n\r\nMore of the text.\n"),
    ("llama", "a", "{\"text\": \"a b\"}\n{\"text\": \"c d\"}\n"),
    ("llama", "a.tsv", "question\tanswer\nq\t−$1{,}800.50 or 3/4 or 1.5e-7\nr\t#### 12/7\n"),
    ("llama", "a.tsv", "question\tanswer\nq\t```json {\"a\": [1, 2.0]}```\nr\t[1e9]\n"),
];

start_from!(
    (0..).zip(FILES).map(|(at, (.., text))| [&[at, 0], text.as_bytes()].concat()).collect()
);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [file, flags, bytes @ ..] = input else { return };
    let (model, name, example) = FILES[usize::from(*file) % FILES.len()];
    let (mut settings, flags) = (settings(name, bytes), usize::from(*flags));
    if example.starts_with("question") {
        settings.reading.task = Some(Task::Grpo);
        settings.grading.grader = Some(GRADERS[(flags + usize::from(file % 2)) % GRADERS.len()]);
    }
    settings.reading.encoding = (flags >= 128).then(|| ENCODINGS[flags % ENCODINGS.len()].into());
    allow(preview(model, &settings));
});
