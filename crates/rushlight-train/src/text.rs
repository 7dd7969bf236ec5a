//! Reads text files and folders of them.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8};
use rushlight::Result;
use walkdir::WalkDir;

use crate::errors::{cannot, invalid};
use crate::run_folder::is_run_folder;

const TABLES: [&str; 6] = ["csv", "json", "jsonl", "ndjson", "parquet", "tsv"];
/// A file named like this is meant as text, so it is never passed over.
const TEXTS: [&str; 4] = ["md", "rst", "text", "txt"];
/// How much of a file is read before it is taken for binary.
const HEAD_BYTES: u64 = 8192;

enum Content {
    Text(String),
    Binary,
    Table,
}

/// The text of the file `path`, or of each text file under the folder `path` in sorted order.
pub(crate) fn read_documents(path: &Path) -> Result<Vec<String>> {
    let documents = if path.is_dir() {
        read_folder(path)?
    } else {
        match read_file(path)? {
            Content::Text(text) => vec![text],
            Content::Binary => return Err(not_text(path)),
            Content::Table => {
                return Err(invalid(format_args!(
                    "{}: tables are not supported; export the text to .txt files, or rename the \
                     file to .txt to use it as it is",
                    path.display()
                )));
            }
        }
    };
    if documents.iter().all(|text| text.trim().is_empty()) {
        let path = path.display();
        return Err(invalid(format_args!(
            "{path} is empty or holds no text; give a text file or a folder of them"
        )));
    }
    Ok(documents)
}

fn read_folder(folder: &Path) -> Result<Vec<String>> {
    if is_run_folder(folder) {
        return Err(invalid(format_args!(
            "{} is a run's folder, whose files would be read as text; keep --data and --out apart",
            folder.display()
        )));
    }
    let mut documents = Vec::new();
    let (mut hidden, mut binary, mut tables) = (Vec::new(), Vec::new(), Vec::new());
    let entries = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
    let is_hidden = |path: &Path| {
        path != folder
            && path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    for entry in entries.filter_entry(|entry| {
        // With `--data . --out run`, a run would otherwise read its own tokenizer files on resuming.
        if entry.depth() > 0 && entry.file_type().is_dir() && is_run_folder(entry.path()) {
            return false;
        }
        let skip = is_hidden(entry.path());
        hidden.extend(skip.then(|| entry.path().to_owned()));
        !skip
    }) {
        let entry = match entry {
            Ok(entry) => entry,
            // Editors leave hidden links to nowhere as locks.
            Err(error) if error.path().is_some_and(is_hidden) => continue,
            Err(error) => {
                return Err(cannot(
                    "read",
                    folder,
                    format_args!("{error}; mend or remove that entry"),
                ));
            }
        };
        let (kind, path) = (entry.file_type(), entry.into_path());
        if kind.is_dir() {
            continue;
        }
        // Reading a pipe or a device could wait for ever.
        match if kind.is_file() { read_file(&path)? } else { Content::Binary } {
            Content::Text(text) => documents.push(text),
            Content::Binary if has_extension(&path, &TEXTS) => return Err(not_text(&path)),
            Content::Binary => binary.push(path),
            Content::Table => tables.push(path),
        }
    }
    warn_skipped("hidden", &hidden);
    warn_skipped("not text", &binary);
    warn_skipped("tables are not supported", &tables);
    Ok(documents)
}

fn read_file(path: &Path) -> Result<Content> {
    let failed = |error| cannot("read", path, format_args!("{error}; check the path of the data"));
    let mut file = File::open(path).map_err(failed)?;
    if has_extension(path, &TABLES) {
        return Ok(Content::Table);
    }
    let mut bytes = Vec::new();
    file.by_ref().take(HEAD_BYTES).read_to_end(&mut bytes).map_err(failed)?;
    if bytes.starts_with(b"%PDF-") || (bytes.contains(&0) && Encoding::for_bom(&bytes).is_none()) {
        return Ok(Content::Binary);
    }
    file.read_to_end(&mut bytes).map_err(failed)?;

    let (text, encoding, malformed) = UTF_8.decode(&bytes);
    if text.contains('\0') {
        return Ok(Content::Binary);
    }
    if malformed {
        let line = 1 + text
            .chars()
            .take_while(|&c| c != char::REPLACEMENT_CHARACTER)
            .filter(|&c| c == '\n')
            .count();
        let (path, encoding) = (path.display(), encoding.name());
        return Err(invalid(format_args!(
            "{path}, line {line}: not valid {encoding}; save the file as UTF-8"
        )));
    }
    Ok(Content::Text(text.replace("\r\n", "\n")))
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension()
        .is_some_and(|own| extensions.iter().any(|other| own.eq_ignore_ascii_case(other)))
}

fn not_text(path: &Path) -> rushlight::Error {
    invalid(format_args!(
        "{} is not text: it is binary, compressed, or UTF-16 without a byte-order mark; save it \
         as plain UTF-8",
        path.display()
    ))
}

fn warn_skipped(reason: &str, paths: &[PathBuf]) {
    match paths {
        [] => {}
        [only] => log::warn!("skipped {} ({reason})", only.display()),
        [first, rest @ ..] => {
            log::warn!("skipped {} and {} more ({reason})", first.display(), rest.len())
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn read(files: &[(&str, &[u8])], path: &str) -> Result<Vec<String>> {
        let folder = tempfile::tempdir().unwrap();
        for (name, bytes) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        read_documents(&folder.path().join(path))
    }

    #[test]
    fn byte_order_marks_and_line_endings_do_not_change_the_text() {
        let windows = "\u{feff}naïve\r\n🕯\r\n";
        let little: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [windows.as_bytes(), &little, &big] {
            assert_eq!(read(&[("a.txt", bytes)], "a.txt").unwrap(), ["naïve\n🕯\n"]);
        }
    }

    #[test]
    fn a_folder_gives_its_visible_text_files_by_sorted_path() {
        let files: [(&str, &[u8]); 9] = [
            ("b.md", b"third"),
            ("a/z", b"second"),
            ("a/b.txt", b"first"),
            (".git/config", b"hidden"),
            (".DS_Store", b"hidden"),
            ("logo.png", b"\x89PNG\0"),
            ("rows.CSV", b"a,b"),
            ("run/.rushlight.lock", b""),
            ("run/model/merges.txt", b"t h"),
        ];
        assert_eq!(read(&files, "").unwrap(), ["first", "second", "third"]);
    }

    #[test]
    fn text_in_another_encoding_is_refused_even_in_a_folder() {
        let cases: [(&[u8], _); 3] = [
            (b"one\ncaf\xe9", "b.txt, line 2: not valid UTF-8"),
            (b"h\0i\0", "b.txt is not text"),
            (b"\xff\xfe\0\0h\0\0\0", "b.txt is not text"),
        ];
        for (bytes, expected) in cases {
            let error = read(&[("a.txt", b"fine"), ("b.txt", bytes)], "").unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
