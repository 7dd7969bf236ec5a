//! Decides which files of a folder are its data. What plainly holds data is read or refused.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use rushlight::Result;

use super::columns::{Layout, Purpose};
use super::file::{DataFile, Format, not_text};
use super::folder::warn_skipped;
use super::listing::Listing;
use super::names::{is_by_product, is_description, is_prose, stem};
use super::packing::extension;
use super::shape::Shape;
use super::sniff::Start;
use super::source::{Part, Source};
use super::table::{self, same_name};
use super::{Reading, Task};

const UNREAD_TABLES: [&str; 13] = [
    "7z", "arrow", "avro", "feather", "numbers", "ods", "orc", "rar", "tar", "tgz", "xls", "xlsb",
    "zip",
];
const UNREAD_DOCUMENTS: [&str; 5] = ["doc", "docx", "epub", "odt", "pdf"];
/// Texts beside tables that are no longer than this are notes about them.
const NOTE_BYTES: u64 = 4 << 10;

/// The files of a folder, by their format.
#[derive(Default)]
struct Mixture {
    texts: Vec<DataFile>,
    tables: Vec<DataFile>,
    /// Tables that seem to describe the others, as `metadata.json` does.
    descriptions: Vec<DataFile>,
    binary: Vec<PathBuf>,
}

impl Source {
    pub(super) fn add_folder(&mut self, listing: &Listing, reading: &Reading) -> Result<()> {
        let mut mixture = Mixture::open(listing, reading)?;
        if reading.is_version_1 {
            self.add_as_version_1(mixture, reading)?;
        } else {
            mixture.drop_packed_copies();
            for file in mixture.texts.iter_mut().chain(&mut mixture.tables) {
                self.notice_conll(file)?;
            }
            mixture.sort_by_content(&self.likely, reading)?;
            let binary = std::mem::take(&mut mixture.binary);
            let added = self.add_mixture(mixture, reading);
            // Data that cannot be read explains why the rest is of no use.
            self.pass_over(&binary, listing).and(added)?;
        }
        self.parts.sort_by(|one, other| one.file.path.cmp(&other.file.path));
        Ok(())
    }

    fn takes_documents(&self, reading: &Reading) -> bool {
        self.asked.purpose == Purpose::Language && reading.columns.is_empty()
    }

    fn add_mixture(&mut self, mixture: Mixture, reading: &Reading) -> Result<()> {
        let Mixture { texts, tables, descriptions, .. } = mixture;
        let is_in_class = |file: &DataFile| file.entry.folder().is_some();
        let is_content = |file: &&DataFile| !is_aside(&file.path);
        let has_documents = texts.iter().any(|file| is_content(&file));
        let outweigh = bytes(texts.iter().filter(is_content)) >= bytes(&tables) && has_documents;
        let has_classes = self.asked.purpose != Purpose::Language
            && reading.columns.is_empty()
            && texts.iter().filter(is_content).any(is_in_class);
        if has_classes && tables.is_empty() {
            self.add_classes(texts)?;
        } else if tables.is_empty() && (has_documents || descriptions.is_empty()) {
            let takes_all = self.takes_documents(reading) || !has_documents;
            let (texts, aside): (Vec<_>, _) =
                texts.into_iter().partition(|file| takes_all || is_content(&file));
            warn_skipped("not one of the tables", &paths(aside));
            texts.into_iter().try_for_each(|file| self.add(file, reading))?;
        } else if outweigh && self.takes_documents(reading) {
            self.add_documents(texts, tables, reading)?;
        } else {
            self.add_tables(tables, texts, reading)?;
        }
        self.add_descriptions(descriptions, reading)
    }

    /// Each file is one text, whose folder is its label.
    fn add_classes(&mut self, texts: Vec<DataFile>) -> Result<()> {
        let mut skipped = Vec::new();
        for file in texts {
            match file.entry.folder() {
                Some(class) if !is_by_product(&file.path) => self.parts.push(Part {
                    file,
                    layout: None,
                    class: Some(class),
                    names: Vec::new(),
                }),
                None if is_prose(&file.path)
                    && !is_aside(&file.path)
                    && file.bytes > NOTE_BYTES =>
                {
                    return Err(file.refuse(
                        "it is in no class's folder; move it into one, or out of the data",
                    ));
                }
                _ => skipped.push(file.path),
            }
        }
        warn_skipped("not a text of a class", &skipped);
        Ok(())
    }

    /// Documents, with the tables that hold plain text too.
    fn add_documents(
        &mut self,
        texts: Vec<DataFile>,
        tables: Vec<DataFile>,
        reading: &Reading,
    ) -> Result<()> {
        let (texts, logs): (Vec<_>, _) = texts.into_iter().partition(|it| !is_by_product(&it.path));
        warn_skipped("not one of the documents", &paths(logs));
        texts.into_iter().try_for_each(|file| self.add(file, reading))?;
        let mut skipped = Vec::new();
        for file in tables {
            let (path, holds_examples) = (file.path.clone(), holds_examples(&file, &self.likely)?);
            match self.add(file, reading) {
                Err(cause) if holds_examples => return Err(cause),
                Err(_) => skipped.push(path),
                Ok(()) => {}
            }
        }
        warn_skipped("a table without text, among documents", &skipped);
        Ok(())
    }

    /// Tables, with the documents beside them if all are plain text.
    fn add_tables(
        &mut self,
        tables: Vec<DataFile>,
        texts: Vec<DataFile>,
        reading: &Reading,
    ) -> Result<()> {
        let (most_notes, mut notes) = (NOTE_BYTES.min(bytes(&tables)), 0);
        tables.into_iter().try_for_each(|file| self.add(file, reading))?;
        let is_text = matches!(self.layout(), Some(Layout::Text { .. }));
        let told_by_content =
            |part: &&Part| part.layout.is_some() && Format::of(&part.file.path) == Format::Text;
        let cut_tables = self.parts.iter().filter(told_by_content);
        let cut_tables: HashSet<_> =
            cut_tables.map(|part| shared_by_pieces(&part.file.path).to_vec()).collect();
        let mut skipped = Vec::new();
        for file in texts {
            // Such are the later pieces of a table that was cut up, which have no header.
            let is_piece = ["", "txt"].contains(&extension(&file.path).as_str())
                && Start::of(&file)?.first_line().contains('\t')
                || cut_tables.contains(shared_by_pieces(&file.path));
            let is_document = is_prose(&file.path) || extension(&file.path).is_empty();
            if is_aside(&file.path) || file.bytes == 0 || !(is_piece || is_document) {
                skipped.push(file.path);
            } else if is_text && self.takes_documents(reading) && !is_piece {
                self.add(file, reading)?;
            } else if let Some(table) = self.parts.first()
                && (is_piece || notes + file.bytes > most_notes)
            {
                return Err(file.refuse(format_args!(
                    "it is plain text or lacks a header, but {} is a table; give data of one kind, or move it out of the folder",
                    table.file.path.display()
                )));
            } else {
                notes += file.bytes;
                skipped.push(file.path);
            }
        }
        warn_skipped("not one of the tables", &skipped);
        Ok(())
    }

    /// Such a file is data after all if it is alone, or has columns like the other tables'.
    fn add_descriptions(&mut self, files: Vec<DataFile>, reading: &Reading) -> Result<()> {
        if self.parts.is_empty() {
            return files.into_iter().try_for_each(|file| self.add(file, reading));
        }
        let mut skipped = Vec::new();
        for file in files {
            let (path, count) = (file.path.clone(), self.parts.len());
            let is_added = self.add(file, reading).is_ok() && self.parts.len() > count;
            let (others, last) = self.parts.split_at(count);
            let is_usual = |name: &&str| self.likely.iter().any(|it| same_name(it, name));
            let fits = is_added
                && self.parts[0].class.is_none()
                && (others.iter().any(|other| other.layout == last[0].layout)
                    || last[0].layout.iter().all(|it| it.columns().iter().all(is_usual)));
            if !fits {
                self.parts.truncate(count);
                skipped.push(path);
            }
        }
        warn_skipped("about the data, and not part of it", &skipped);
        Ok(())
    }

    /// Refuses the data in a format that is not read, unless a file of the same name stands for it.
    fn pass_over(&self, binary: &[PathBuf], listing: &Listing) -> Result<()> {
        let unread: HashSet<_> = binary.iter().collect();
        let read = listing.entries.iter().map(|it| &it.path).filter(|it| !unread.contains(it));
        let stems: HashSet<_> = read.map(|path| (path.parent(), stem(path))).collect();
        for path in binary.iter().filter(|path| !stems.contains(&(path.parent(), stem(path)))) {
            let extension = extension(path);
            let is_document = UNREAD_DOCUMENTS.contains(&&*extension) && !is_description(path);
            if UNREAD_TABLES.contains(&&*extension) || (is_document && self.layout().is_none()) {
                return Err(not_text(path));
            }
        }
        warn_skipped("not text", binary);
        Ok(())
    }

    /// A run of version 1 took a folder for documents or for tables, whichever had more bytes.
    fn add_as_version_1(&mut self, mixture: Mixture, reading: &Reading) -> Result<()> {
        let Mixture { texts, tables, .. } = mixture;
        let is_content = |file: &&DataFile| {
            let stem = file.path.file_stem().unwrap_or_default();
            let names = "readme license licence dataset_info dataset_infos dataset_dict";
            !names.split(' ').any(|name| stem.eq_ignore_ascii_case(name))
        };
        let takes_documents = self.takes_documents(reading);
        let outweigh =
            bytes(texts.iter().filter(is_content)) >= bytes(tables.iter().filter(is_content));
        if tables.is_empty() || (takes_documents && outweigh) {
            texts.into_iter().try_for_each(|file| self.add(file, reading))?;
            for file in tables {
                // That version passed over a table without text.
                self.add(file, reading).ok();
            }
            return Ok(());
        }
        for file in tables.into_iter().chain(texts).filter(|file| is_content(&file)) {
            let is_text = matches!(self.layout(), Some(Layout::Text { .. }));
            if file.format != Format::Text || (takes_documents && is_text) {
                self.add(file, reading)?;
            }
        }
        Ok(())
    }
}

impl Mixture {
    fn open(listing: &Listing, reading: &Reading) -> Result<Self> {
        let mut mixture = Self::default();
        let is_table = |path: &Path| Format::of(path) != Format::Text && !is_aside(path);
        let has_tables = listing.entries.iter().any(|entry| is_table(&entry.path));
        for entry in &listing.entries {
            let path = &entry.path;
            if reading.is_version_1
                && ["xz", "bz2"].iter().any(|it| path.extension() == Some(it.as_ref()))
            {
                continue;
            }
            match DataFile::open(entry, reading) {
                Ok(Some(file)) if file.format == Format::Text => mixture.texts.push(file),
                Ok(Some(file)) => mixture.tables.push(file),
                // A log is not read beside tables, so its bytes need not be valid.
                Ok(None) | Err(_)
                    if has_tables && is_aside(path) && Format::of(path) == Format::Text =>
                {
                    mixture.binary.push(path.clone())
                }
                Ok(None) if Format::of(path) != Format::Text || is_prose(path) => {
                    return Err(not_text(path));
                }
                Ok(None) => mixture.binary.push(path.clone()),
                Err(error) => return Err(error),
            }
        }
        Ok(mixture)
    }

    /// A download often stays beside what was unpacked from it.
    fn drop_packed_copies(&mut self) {
        let mut copies = Vec::new();
        for files in [&mut self.texts, &mut self.tables] {
            let plain = files.iter().filter(|file| !file.is_packed());
            let plain: HashSet<_> = plain.map(|file| file.checksum).collect();
            let is_copy = |file: &mut DataFile| file.is_packed() && plain.contains(&file.checksum);
            copies.extend(files.extract_if(.., is_copy));
        }
        warn_skipped("a packed copy of another file", &paths(copies));
    }

    fn sort_by_content(&mut self, likely: &[String], reading: &Reading) -> Result<()> {
        for mut file in std::mem::take(&mut self.texts) {
            if !is_aside(&file.path) && file.format == Format::Text {
                let start = Start::of(&file)?;
                let is_json = start.is_json_lines() && reading.task != Some(Task::Text);
                file.format = if is_json { Format::Json } else { start.format_of_line(likely) };
            }
            if file.format == Format::Text { &mut self.texts } else { &mut self.tables }.push(file);
        }
        for mut file in std::mem::take(&mut self.tables) {
            // What is wrong with it is said when it is read.
            table::survey_json(&mut file, likely).ok();
            let is_settings = file.shape == Shape::Settings && extension(&file.path) == "json";
            let is_description = is_settings || is_description(&file.path);
            if is_description { &mut self.descriptions } else { &mut self.tables }.push(file);
        }
        Ok(())
    }
}

fn is_aside(path: &Path) -> bool {
    is_description(path) || is_by_product(path)
}

/// The start of `path` that the pieces of one file have in common, as `xaa` and `xab` do.
fn shared_by_pieces(path: &Path) -> &[u8] {
    let name = path.as_os_str().as_encoded_bytes();
    &name[..name.len().saturating_sub(2)]
}

/// Whether a table among documents is more than a program's settings or a list of figures.
fn holds_examples(file: &DataFile, likely: &[String]) -> Result<bool> {
    Ok(match file.format {
        Format::Json if extension(&file.path) != "json" => true,
        Format::Json if file.shape == Shape::Row => false,
        Format::Json | Format::Delimited => Start::of(file)?.format(likely) != Format::Text,
        _ => true,
    })
}

fn bytes<'a>(files: impl IntoIterator<Item = &'a DataFile>) -> u64 {
    files.into_iter().map(|file| file.bytes).sum()
}

fn paths(files: Vec<DataFile>) -> Vec<PathBuf> {
    files.into_iter().map(|file| file.path).collect()
}
