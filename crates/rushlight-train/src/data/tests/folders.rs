//! Which files of a folder are read, and for what.

use super::*;

const CHAT: &[u8] = b"{\"prompt\": \"q\", \"response\": \"a\"}\n";

fn rows(files: Files<'_>) -> Result<Value> {
    read_with(files, &Columns::default(), Purpose::Language)
}

fn chats(count: usize) -> Value {
    vec![json!([{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]); count]
        .into()
}

#[test]
fn the_pieces_of_a_table_are_not_learned_as_raw_text() {
    assert_eq!(rows(&[("xaa", CHAT), ("xab", CHAT)]).unwrap(), chats(2));
    let unknown = b"{\"q\": 1, \"a\": 2}\n{\"q\": 3, \"a\": 4}\n";
    assert_refused(rows(&[("xaa", unknown), ("xab", unknown)]), "The columns are");
    assert_refused(rows(&[("xaa", b"prompt,response\nq,a\n"), ("xab", b"q,a\n")]), "xab");
}

#[test]
fn what_only_accompanies_the_data_is_not_read() {
    let log = b"fetched a page \xff\n".repeat(500);
    for other in [
        ("scrape.log", &log[..]),
        ("scrape.log.1", &log[..15]),
        ("train.jsonl.bak", CHAT),
        ("metadata.json", br#"{"rows": 1, "files": [{"path": "train.jsonl"}]}"#),
        ("counts.json", br#"{"rows": 1}"#),
        ("notes.txt", b"From May"),
        ("train.zip", &zip(&[("train.jsonl", CHAT)])),
        ("train.xls", b"\0\0"),
    ] {
        assert_eq!(rows(&[("train.jsonl", CHAT), other]).unwrap(), chats(1), "{}", other.0);
    }
    let texts = rows(&[("a.jsonl", br#"{"text": "a"}"#), ("scrape.log", b"fetched many a page")]);
    assert_eq!(texts.unwrap(), json!(["a"]));
}

#[test]
fn what_holds_data_is_read_or_refused() {
    for other in
        [("metadata.jsonl", CHAT), ("more.zip", &zip(&[("b.jsonl", &CHAT[..CHAT.len() - 1])]))]
    {
        assert_eq!(rows(&[("a.jsonl", CHAT), other]).unwrap(), chats(2));
    }
    let book = b"Once upon a time. ".repeat(500);
    for (files, phrase) in [
        ([("a.jsonl", CHAT), ("book.txt", &book[..])], "data of one kind"),
        ([("a.jsonl", b"{\"text\": "), ("book.txt", &book[..])], "a.jsonl, line 1"),
        ([("a.jsonl", CHAT), ("b.xls", b"\0\0")], "b.xls is not text"),
        ([("a.txt", b"fine"), ("b.pdf", b"%PDF-1.7")], "b.pdf is not text"),
        ([("state.json", b"{}"), ("data.arrow", b"\0\0")], "save the table as Parquet"),
    ] {
        assert_refused(rows(&files), phrase);
    }
}

/// The paths that are taken for validation and for tests.
fn held_out(paths: &str, has_classes: bool) -> String {
    let folder = folder(&Vec::from_iter(paths.split(' ').map(|path| (path, &b""[..]))));
    let sets = Sets::of(&Listing::of(folder.path(), true).unwrap(), has_classes);
    let names = |listing: Listing| {
        let paths = listing.entries.iter().map(|it| it.path.strip_prefix(folder.path()).unwrap());
        Vec::from_iter(paths.map(|path| path.to_str().unwrap().replace('\\', "/"))).join(" ")
    };
    format!("{}|{}", names(sets.validation), names(sets.test))
}

#[test]
fn the_sets_of_a_folder_are_known_by_their_names() {
    for (paths, has_classes, expected) in [
        ("train.csv test.csv dev.tsv", true, "dev.tsv|test.csv"),
        ("reviews.csv reviews_test.csv.gz", true, "|reviews_test.csv.gz"),
        (
            "data/train-0-of-1.parquet data/test_sft-0-of-1.parquet",
            false,
            "|data/test_sft-0-of-1.parquet",
        ),
        ("a.jsonl validation/part.jsonl", false, "validation/part.jsonl|"),
        ("train/metadata.csv test/metadata.csv", true, "|test/metadata.csv"),
        ("train.json test_labels.json", true, "|test_labels.json"),
        ("wiki.train.raw wiki.valid.raw wiki.test.raw", false, "wiki.valid.raw|wiki.test.raw"),
        ("corpus.train corpus.valid", false, "corpus.valid|"),
        ("a.txt test.txt", false, "|test.txt"),
        ("train/cat/1.png Val/cat/1.png test/1.png", true, "Val/cat/1.png|test/1.png"),
        ("cat/1.png dog/1.png val/cat/1.png", true, "val/cat/1.png|"),
        ("cat/train/1.png cat/test/1.png", true, "|cat/test/1.png"),
        ("train/dev/1.txt train/train/1.txt test/dev/1.txt", true, "|test/dev/1.txt"),
    ] {
        assert_eq!(held_out(paths, has_classes), expected, "{paths}");
    }
}

#[test]
fn ordinary_documents_and_classes_are_no_sets() {
    for (paths, has_classes) in [
        ("docs/test-plan.md docs/training.md docs/testing.md docs/test.md", false),
        ("intro.txt test-plan.txt latest.txt", false),
        ("src/main.py test/main.py dev/setup.md", false),
        ("dev/1.txt ops/1.txt ops/test.txt training/1.txt", true),
        ("car/1.png train/1.png dev/1.png car/test.png", true),
        ("dev/a.csv ops/a.csv blood_test_results.csv", true),
    ] {
        assert_eq!(held_out(paths, has_classes), "|", "{paths}");
    }
}
