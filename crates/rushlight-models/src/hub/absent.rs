//! The hub in a build without it.

use std::path::PathBuf;

use rushlight::{Error, ErrorKind, Result};

use super::{Download, OnDownload};

pub(crate) enum HubRepo {}

impl HubRepo {
    pub fn open(id: &str, _: OnDownload) -> Result<Self> {
        let message =
            format!("{id} is not a folder, and this program was built without the `hub` feature");
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    pub fn open_data_set(id: &str) -> Result<(Self, Vec<String>)> {
        let message =
            format!("hf:{id} is on the hub, and this program was built without the `hub` feature");
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    pub fn fetch_reporting(&self, _: &str, _: &mut dyn FnMut(Download<'_>)) -> Result<PathBuf> {
        match *self {}
    }

    pub fn is_offline(&self) -> bool {
        match *self {}
    }

    pub fn contains(&self, _: &str) -> bool {
        match *self {}
    }

    pub fn names_in(&self, _: &str) -> Result<Vec<String>> {
        match *self {}
    }

    pub fn fetch(&self, _: &str) -> Result<PathBuf> {
        match *self {}
    }
}
