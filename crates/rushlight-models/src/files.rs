//! Finds a model's files, in a folder or on the hub.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rushlight::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;

use crate::Architecture;
use crate::errors::{cannot_read, invalid, unsupported};
use crate::families::Family;
use crate::file_names::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, INDEX, TEMPLATE_FILE, TEMPLATE_FOLDER,
    TOKENIZER_CONFIG, WEIGHTS, is_plain_file_name, names_in_folder,
};
use crate::formats::adapter::AdapterConfig;
use crate::hub::{self, Download, HubRepo, OnDownload};
use crate::run_files::{self, CheckpointWeights};
use crate::small_file::{self, SmallFile};

/// If an adapter has the first file, its base's copies of the other files and folders belong to another tokenizer.
const SUPERSEDED: [(&str, &[&str]); 3] = [
    (
        TOKENIZER_CONFIG,
        &[
            "special_tokens_map.json",
            "added_tokens.json",
            "chat_template.json",
            TEMPLATE_FILE,
            TEMPLATE_FOLDER,
        ],
    ),
    ("vocab.json", &["tokenizer.json"]),
    ("vocab.txt", &["tokenizer.json"]),
];

/// Where a model's files are: a Hugging Face folder, or a repository on the hub.
///
/// A repository's files are downloaded when first needed, so a model that cannot be used is
/// refused before its weights are fetched.
///
/// The folder of a LoRA adapter stands for its base model with the adapter on it. A run's folder
/// stands for its result, or for its best weights so far, and a run's checkpoint for those of its step.
pub struct ModelFiles {
    base: Source,
    /// Its files come before those of the base.
    adapter: Option<(Source, AdapterConfig)>,
    /// The user's own.
    pub(crate) families: Vec<Family<'static>>,
    /// Files that were opened as a folder have none.
    on_download: Option<OnDownload>,
}

struct Source {
    /// The hub's id, or the folder with the files.
    name: PathBuf,
    /// Where the weights are, if not in that folder, and the path that stands for both.
    checkpoint: Option<(CheckpointWeights, PathBuf)>,
    hub: Option<HubRepo>,
}

impl ModelFiles {
    /// Opens the folder `model` if there is one, and otherwise the hub's repository of that name.
    ///
    /// The hub's cache is shared with the Python tools, and is used alone when the hub cannot be
    /// reached. `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`, `HF_ENDPOINT`, `HF_HUB_OFFLINE`,
    /// `HF_HUB_ETAG_TIMEOUT` and `HF_HUB_DOWNLOAD_TIMEOUT` have their usual meanings.
    pub fn open(
        model: impl AsRef<Path>,
        on_download: impl Fn(Download<'_>) + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::find(model.as_ref(), Some(Arc::new(on_download)))
    }

    /// Opens a folder, and never uses the network.
    pub fn folder(path: impl AsRef<Path>) -> Result<Self> {
        Self::find(path.as_ref(), None)
    }

    fn find(name: &Path, on_download: Option<OnDownload>) -> Result<Self> {
        let given = Self {
            base: Source::open(name, on_download.clone())?,
            adapter: None,
            families: Vec::new(),
            on_download: on_download.clone(),
        };
        if !given.base.is_adapter() {
            return Ok(given);
        }
        let file = given.read(ADAPTER_CONFIG)?;
        let config = AdapterConfig::parse(&file)?;
        let base = Source::open(config.base.as_ref(), on_download.clone()).map_err(|error| {
            let advice = "if it has moved, set base_model_name_or_path there";
            let path = file.path.display();
            Error::new(error.kind(), format!("the base model in {path} ({advice}): {error}"))
        })?;
        if base.is_adapter() {
            return Err(invalid(
                &file.path,
                "its base model is an adapter too; merge that one first",
            ));
        }
        if let (Some(hub), Some(revision)) = (&base.hub, &config.revision) {
            // A file's folder in the cache is named for its commit.
            let is_main = hub.fetch(CONFIG)?.parent().is_some_and(|it| it.ends_with(revision));
            if !is_main {
                let problem = format_args!(
                    "it needs the revision {revision:?} of {0}, and only main can be read; run \
                     `hf download {0} --revision {revision}` and set base_model_name_or_path to \
                     that folder",
                    config.base
                );
                return Err(unsupported(&file.path, problem));
            }
        }
        Ok(Self { base, adapter: Some((given.base, config)), families: Vec::new(), on_download })
    }

    /// Has a config of `model_type` read into an architecture of your own, in place of any that is
    /// built in. Everything that takes these files then works on it, the trainer included.
    #[must_use]
    pub fn with_family<A: Architecture + DeserializeOwned + 'static>(
        mut self,
        model_type: &'static str,
    ) -> Self {
        self.families.insert(0, (model_type, |file| Ok(Arc::new(file.json::<A>()?))));
        self
    }

    /// Opens another folder with the same [families](Self::with_family).
    pub fn related(&self, folder: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { families: self.families.clone(), ..Self::folder(folder)? })
    }

    /// Opens another model as these files were opened: from the hub too, unless they are a
    /// [`folder`](Self::folder), and with the same families.
    pub fn open_other(&self, model: impl AsRef<Path>) -> Result<Self> {
        let other = Self::find(model.as_ref(), self.on_download.clone())?;
        Ok(Self { families: self.families.clone(), ..other })
    }

    /// The folder's path or the repository's id.
    pub fn name(&self) -> &Path {
        self.top().shown_name()
    }

    /// If this is an adapter, the folder or the id of its base model.
    pub fn adapter_base(&self) -> Option<&Path> {
        self.adapter.as_ref().map(|_| self.base.shown_name())
    }

    fn top(&self) -> &Source {
        self.adapter.as_ref().map_or(&self.base, |(source, _)| source)
    }

    /// Whether the weights, or those of an adapter's base, are a checkpoint, which its run may delete.
    pub fn rests_on_checkpoint(&self) -> bool {
        self.base.checkpoint.is_some()
    }

    /// The checkpoint that has the weights in the place of `file`.
    pub(crate) fn checkpoint_for(&self, file: &str) -> Option<&CheckpointWeights> {
        let source = self.source_of(file).filter(|source| source.checkpoint_holds(file))?;
        source.checkpoint.as_ref().map(|(weights, _)| weights)
    }

    /// A name for the model without its adapter that holds in any working directory.
    pub(crate) fn lasting_name(&self) -> String {
        let name = self.base.shown_name();
        if self.base.hub.is_none()
            && let Ok(absolute) = std::path::absolute(name)
        {
            return absolute.to_string_lossy().into_owned();
        }
        name.to_string_lossy().into_owned()
    }

    /// That of the model, or of an adapter's base.
    pub(crate) fn hub_id(&self) -> Option<String> {
        self.base.hub.as_ref().map(|_| self.lasting_name())
    }

    pub(crate) fn adapter(&self) -> Option<&AdapterConfig> {
        self.adapter.as_ref().map(|(_, config)| config)
    }

    fn source_of(&self, file: &str) -> Option<&Source> {
        if let Some((adapter, _)) = &self.adapter
            && file != CONFIG
        {
            if adapter.contains(file) {
                return Some(adapter);
            }
            let top = file.split_once('/').map_or(file, |(folder, _)| folder);
            if SUPERSEDED.iter().any(|(own, others)| others.contains(&top) && adapter.contains(own))
            {
                return None;
            }
        }
        self.base.contains(file).then_some(&self.base)
    }

    /// Whether the model has `file`. Downloads nothing.
    pub(crate) fn contains(&self, file: &str) -> bool {
        self.source_of(file).is_some()
    }

    pub(crate) fn adapter_contains(&self, file: &str) -> bool {
        self.adapter.as_ref().is_some_and(|(source, _)| source.contains(file))
    }

    /// The paths of the files that the model has in `folder`, which is empty or ends with a slash.
    pub(crate) fn names_in(&self, folder: &str) -> Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for source in self.adapter.iter().map(|(source, _)| source).chain([&self.base]) {
            let plain = source.names_in(folder)?.into_iter().filter(|it| is_plain_file_name(it));
            names.extend(plain.map(|name| format!("{folder}{name}")));
        }
        names.retain(|name| self.contains(name));
        Ok(names)
    }

    /// The path of `file` on disk, downloading it if need be.
    pub(crate) fn path(&self, file: &str) -> Result<PathBuf> {
        let Source { name, hub, .. } = self.source_of(file).ok_or_else(|| self.missing(file))?;
        hub.as_ref().map_or_else(|| Ok(name.join(file)), |hub| hub.fetch(file))
    }

    pub(crate) fn read(&self, file: &'static str) -> Result<SmallFile> {
        let (path, bytes) = self.read_bytes(file)?;
        Ok(SmallFile { name: file, path, bytes })
    }

    pub(crate) fn read_bytes(&self, file: &str) -> Result<(PathBuf, Vec<u8>)> {
        let path = self.path(file)?;
        let bytes = small_file::read(&path, small_file::LARGEST)?;
        Ok((path, bytes))
    }

    pub(crate) fn read_optional(&self, file: &'static str) -> Result<Option<SmallFile>> {
        self.contains(file).then(|| self.read(file)).transpose()
    }

    /// The error for a model that lacks `what`.
    pub(crate) fn missing(&self, what: &str) -> Error {
        let name = if what == ADAPTER_WEIGHTS { self.name() } else { &self.base.name }.display();
        let message = if self.base.hub.as_ref().is_some_and(HubRepo::is_offline) {
            format!("the cached copy of {name} has no {what}; run once with access to the hub")
        } else {
            format!("{name} has no {what}; give a complete Hugging Face model")
        };
        Error::new(ErrorKind::Io, message)
    }
}

impl Source {
    /// The hub is used only if there is someone to tell of downloads.
    fn open(path: &Path, on_download: Option<OnDownload>) -> Result<Self> {
        let id = path.to_str().filter(|id| !path.exists() && hub::is_repository_id(id));
        if let (Some(id), Some(on_download)) = (id, on_download) {
            let hub = HubRepo::open(id, on_download).map_err(|error| {
                // A slip in `runs/chat` has the form of a hub id.
                if !path.parent().is_some_and(Path::is_dir) {
                    return error;
                }
                let first =
                    "there is no such folder; check the path. It was also tried as a hub id";
                Error::new(error.kind(), format!("cannot read {id}: {first}: {error}"))
            })?;
            return Ok(Self { name: path.to_owned(), checkpoint: None, hub: Some(hub) });
        }
        let is_model = [CONFIG, ADAPTER_CONFIG].iter().any(|file| path.join(file).exists());
        if !is_model && let Some((name, weights)) = run_files::resolve(path)? {
            let checkpoint = weights.map(|weights| (weights, path.to_owned()));
            return Ok(Self { name, checkpoint, hub: None });
        }
        if path.is_file() {
            return Err(invalid(
                path,
                "this is a file; give the folder that holds config.json, or a checkpoint in its run's folder",
            ));
        }
        if !path.is_dir() {
            let advice = "give a folder with config.json, or a hub id like distilbert/distilgpt2";
            return Err(cannot_read(path, format_args!("there is no such folder; {advice}")));
        }
        Ok(Self { name: path.to_owned(), checkpoint: None, hub: None })
    }

    fn shown_name(&self) -> &Path {
        self.checkpoint.as_ref().map_or(&self.name, |(_, given)| given)
    }

    fn checkpoint_holds(&self, file: &str) -> bool {
        let own =
            || if self.name.join(ADAPTER_CONFIG).exists() { ADAPTER_WEIGHTS } else { WEIGHTS };
        self.checkpoint.is_some() && file == own()
    }

    fn contains(&self, file: &str) -> bool {
        match &self.hub {
            Some(hub) => hub.contains(file),
            // A broken link counts, so that it is reported instead of passed over.
            None => self.checkpoint_holds(file) || self.name.join(file).symlink_metadata().is_ok(),
        }
    }

    fn names_in(&self, folder: &str) -> Result<Vec<String>> {
        match &self.hub {
            Some(hub) => hub.names_in(folder),
            None => names_in_folder(&self.name.join(folder)),
        }
    }

    fn is_adapter(&self) -> bool {
        self.contains(ADAPTER_CONFIG) && !self.contains(WEIGHTS) && !self.contains(INDEX)
    }
}
