//! Tells the training, validation and test files of a folder apart.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use rushlight::Result;
use rushlight_models::ImagePreprocessor;

use super::file::Format;
use super::folder::first_and_count;
use super::listing::{Entry, Listing};
use super::names::{Set, SetWord, is_by_product, is_description, is_prose};
use super::packing::extension;
use crate::errors::invalid;

/// The files of a listing, whose paths within it leave out the folders that are sets.
pub(crate) struct Sets {
    pub training: Listing,
    pub validation: Listing,
    pub test: Listing,
}

impl Sets {
    /// With `has_classes`, a folder may be a class, whatever its name.
    pub fn of(listing: &Listing, has_classes: bool) -> Self {
        let [training, validation, test] = [(); 3].map(|()| listing.with(Vec::new()));
        let mut sets = Self { training, validation, test };
        // Whoever names a file, or the folder of one set, means all of it.
        let own = SetWord::of(&listing.path.file_name().unwrap_or_default().to_string_lossy());
        let is_one_set = own.is_some_and(|own| own.is_alone && own.set != Set::Training);
        if listing.is_folder {
            sets.add(&listing.entries, 0, has_classes);
        }
        if !listing.is_folder || (is_one_set && !sets.has_training()) {
            let none = || listing.with(Vec::new());
            sets = Self { training: listing.clone(), validation: none(), test: none() };
        }
        if sets.is_divided() {
            let held_out = sets.validation.entries.iter().chain(&sets.test.entries);
            let held_out = HashSet::<_>::from_iter(held_out.map(Entry::identity));
            sets.training.entries.retain(|entry| !held_out.contains(&entry.identity()));
        }
        sets
    }

    /// Takes `entries`, whose first `depth` folders are the same.
    fn add(&mut self, entries: &[Entry], depth: usize, has_classes: bool) {
        let groups = entries.chunk_by(|one, other| name_at(one, depth) == name_at(other, depth));
        let children = Vec::from_iter(groups.map(|entries| Child::new(entries, depth)));
        let folder = Folder::new(&children, depth, has_classes);
        let has_sets = children.iter().any(|child| folder.held_out(child).is_some());
        for child in &children {
            let is_training = child.word.as_ref().is_some_and(|word| word.set == Set::Training)
                && (has_sets || (folder.all_are_named && child.has_folders));
            let listing = match folder.held_out(child) {
                Some(Set::Validation) => &mut self.validation,
                Some(_) => &mut self.test,
                None if is_training || !child.is_folder => &mut self.training,
                None => {
                    self.add(child.entries, depth + 1, has_classes);
                    continue;
                }
            };
            listing.entries.extend(child.entries.iter().cloned().map(|mut entry| {
                if child.is_folder {
                    let kept = entry.within.iter().enumerate().filter(|&(at, _)| at != depth);
                    entry.within = kept.map(|(_, name)| name).collect();
                }
                entry
            }));
        }
    }

    fn has_training(&self) -> bool {
        self.training.entries.iter().any(|entry| may_be_data(&entry.path))
    }

    pub fn is_divided(&self) -> bool {
        !(self.validation.entries.is_empty() && self.test.entries.is_empty())
    }

    pub fn require_training(&self) -> Result<()> {
        if !self.has_training()
            && let Some(entry) = self.validation.entries.first().or(self.test.entries.first())
        {
            return Err(invalid(format_args!(
                "{} holds only data for validation or tests, such as {}; to train on that, give it as --data itself",
                self.training.path.display(),
                entry.path.display()
            )));
        }
        Ok(())
    }

    /// All its files, for a folder that is given for validation.
    pub fn into_all(self) -> Listing {
        let Self { training: mut all, validation, test } = self;
        all.entries.extend(validation.entries.into_iter().chain(test.entries));
        all.entries.sort_by(|one, other| one.path.cmp(&other.path));
        all
    }

    /// Leaves `given` for validation, so that no file is on both sides unless all are.
    pub fn validate_on(&mut self, given: &mut Listing) {
        let identities = |entries: &[Entry]| -> HashSet<_> {
            entries.iter().filter(|it| may_be_data(&it.path)).map(Entry::identity).collect()
        };
        let [trained, held_out] = [&self.training, given].map(|it| identities(&it.entries));
        if !trained.is_subset(&held_out) {
            self.training.retain(&|entry| !held_out.contains(&entry.identity()));
        } else if trained.len() < held_out.len() {
            given.retain(&|entry| !trained.contains(&entry.identity()));
        }
        self.validate_on_none();
        self.test.entries.retain(|entry| !held_out.contains(&entry.identity()));
        self.validation = given.clone();
    }

    pub fn validate_on_none(&mut self) {
        self.test.entries.append(&mut self.validation.entries);
    }

    /// Leaves only the test set to evaluate on, or else the validation set, or else everything.
    pub fn for_evaluation(mut self, all: Listing) -> Self {
        let is_named_training = |entry: &Entry| {
            let names = entry.path.strip_prefix(&all.path).unwrap_or(&entry.path).iter();
            let mut words = names.filter_map(|name| SetWord::of(&name.to_string_lossy()));
            words.any(|word| word.set == Set::Training)
        };
        if !self.is_divided() {
            std::mem::swap(&mut self.validation, &mut self.training);
        } else if !self.training.entries.iter().any(is_named_training) {
            self.training.entries.clear();
            self.test.entries.clear();
            self.validation = all;
        } else if !self.test.entries.is_empty() {
            std::mem::swap(&mut self.validation, &mut self.test);
        }
        self.test.entries.append(&mut self.training.entries);
        self
    }

    /// Such as `training on train.csv; validation on val.csv; leaving out test.csv`.
    pub fn describe(&self, validation: &str) -> String {
        let uses = [
            ("training on", &self.training),
            (validation, &self.validation),
            ("leaving out", &self.test),
        ];
        let uses = uses.into_iter().filter_map(|(purpose, listing)| {
            let paths = listing.entries.iter().map(|entry| entry.path.clone());
            let paths: Vec<PathBuf> = paths.filter(|path| may_be_data(path)).collect();
            Some(format!("{purpose} {}", first_and_count(&paths)?))
        });
        Vec::from_iter(uses).join("; ")
    }
}

fn may_be_data(path: &Path) -> bool {
    // A `metadata.csv` is often the data itself.
    let is_table = Format::of(path) != Format::Text && extension(path) != "json";
    !is_by_product(path) && (is_table || !is_description(path))
}

fn name_at(entry: &Entry, depth: usize) -> Option<&OsStr> {
    entry.within.iter().nth(depth)
}

#[derive(Clone, Copy, PartialEq)]
enum Holds {
    Tables,
    PlainText,
    Images,
    /// Such as a manual's pages, or code.
    Documents,
}

impl Holds {
    fn of(path: &Path) -> Self {
        let extension = extension(path);
        if Format::of(path) != Format::Text {
            Self::Tables
        } else if ImagePreprocessor::is_image_name(path) {
            Self::Images
        } else if ["", "raw", "tokens", "txt"].contains(&extension.as_str())
            || (!is_prose(path) && SetWord::of(&extension).is_some())
        {
            Self::PlainText
        } else {
            Self::Documents
        }
    }
}

/// A file or a folder in a folder.
struct Child<'a> {
    entries: &'a [Entry],
    word: Option<SetWord>,
    /// Nothing for what only accompanies data.
    holds: Option<Holds>,
    is_folder: bool,
    has_folders: bool,
}

impl<'a> Child<'a> {
    fn new(entries: &'a [Entry], depth: usize) -> Self {
        let name = name_at(&entries[0], depth).unwrap_or_default();
        let is_folder = name_at(&entries[0], depth + 1).is_some();
        let data = entries.iter().filter(|entry| may_be_data(&entry.path));
        let kinds = data.map(|entry| Holds::of(&entry.path));
        let holds = kinds.reduce(|one, other| if one == other { one } else { Holds::Documents });
        let word = match (is_folder, holds) {
            (false, Some(Holds::Images)) => None,
            (false, _) => SetWord::of_file(Path::new(name)),
            (true, _) => SetWord::of(&name.to_string_lossy()),
        };
        let has_folders = entries.iter().any(|entry| name_at(entry, depth + 2).is_some());
        Self { entries, word, holds, is_folder, has_folders }
    }
}

/// What a folder's children say together.
struct Folder {
    is_top: bool,
    has_classes: bool,
    /// Whether a child has a word for training anywhere in its name.
    has_training: bool,
    /// Whether that word is `train`.
    has_train: bool,
    /// Whether each child is named for a set, and one for training.
    all_are_named: bool,
    has_unnamed_table: bool,
}

impl Folder {
    fn new(children: &[Child<'_>], depth: usize, has_classes: bool) -> Self {
        let words = children.iter().filter_map(|child| child.holds.and(child.word.as_ref()));
        let mut training = words.filter(|word| word.set == Set::Training).peekable();
        let has_training = training.peek().is_some();
        let is_named = |child: &Child<'_>| child.word.is_some() || child.holds.is_none();
        Self {
            is_top: depth == 0,
            has_classes,
            has_training,
            has_train: training.any(SetWord::is_plain),
            all_are_named: has_training && children.iter().all(is_named),
            has_unnamed_table: children
                .iter()
                .any(|it| it.word.is_none() && it.holds == Some(Holds::Tables)),
        }
    }

    /// A table's name is trusted most. Documents and classes are often named `test` or `dev` for
    /// their topic, so they need more to show that they are a set.
    fn held_out(&self, child: &Child<'_>) -> Option<Set> {
        let word = child.word.as_ref().filter(|word| word.set != Set::Training)?;
        let needs_no_training = self.is_top && word.is_alone && word.is_plain();
        let completes_the_sets = self.all_are_named && word.is_last;
        let is_beside_train = self.has_train && word.is_last;
        // Whatever goes with a set, such as `test_labels.json`, is not trained on either.
        let Some(holds) = child.holds else { return self.has_training.then_some(Set::Test) };
        let is_set = match (child.is_folder, holds) {
            (false, Holds::Tables) => {
                self.has_training
                    || word.is_alone
                    || (word.is_plain()
                        && (word.is_last || (word.is_first && self.has_unnamed_table)))
            }
            (true, Holds::Tables) => self.has_training || (word.is_alone && word.is_plain()),
            (false, Holds::PlainText) => {
                (self.all_are_named && self.has_train)
                    || completes_the_sets
                    || is_beside_train
                    || needs_no_training
            }
            (false, _) => self.all_are_named && is_beside_train,
            (true, _) if self.has_classes && self.is_top && !child.has_folders => {
                completes_the_sets || (is_beside_train && word.is_plain())
            }
            (true, holds) => {
                let is_data = self.has_classes || holds == Holds::PlainText;
                completes_the_sets || is_beside_train || (needs_no_training && is_data)
            }
        };
        is_set.then_some(word.set)
    }
}
