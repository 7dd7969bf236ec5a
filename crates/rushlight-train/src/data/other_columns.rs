//! Watches the columns of one table that its layout does not use.

use std::collections::HashMap;

use super::columns::{Layout, Suspicion};
use super::limits;
use super::source::{Part, Source};
use super::table::{Row, same_name};
use super::unused::UnusedParts;

pub(super) struct OtherColumns<'a> {
    source: &'a Source,
    part: &'a Part,
    layout: &'a Layout,
    needed: &'a [&'a str],
    /// Of each name so far, since the rows of a JSON file may bring new ones.
    suspicions: HashMap<String, Suspicion>,
}

impl<'a> OtherColumns<'a> {
    pub fn new(
        source: &'a Source,
        part: &'a Part,
        layout: &'a Layout,
        needed: &'a [&'a str],
    ) -> Self {
        Self { source, part, layout, needed, suspicions: HashMap::new() }
    }

    /// The columns whose cells have to be seen to be judged.
    pub fn worth_reading(&mut self, unused: &mut UnusedParts) -> Vec<&'a str> {
        let names = self.part.names.iter().map(String::as_str);
        names.filter(|name| self.suspect(name, unused) != Suspicion::Aside).collect()
    }

    pub fn count(&mut self, row: &Row, unused: &mut UnusedParts) {
        for (name, value) in &row.cells {
            let suspicion = self.suspect(name, unused);
            if suspicion != Suspicion::Aside {
                let spare = self.layout.spare(suspicion, value, row);
                let place = || self.part.file.place(row.number);
                unused.add_cell(name, spare, self.layout, self.source.asked.purpose, place);
            }
        }
    }

    /// What the name of a column says of it. One that is not needed is noted as unused.
    fn suspect(&mut self, name: &str, unused: &mut UnusedParts) -> Suspicion {
        if let Some(&known) = self.suspicions.get(name) {
            return known;
        }
        if self.suspicions.len() >= limits::COLUMNS {
            return Suspicion::Aside;
        }
        let mut suspicion = Suspicion::Aside;
        if !self.needed.iter().any(|needed| same_name(needed, name)) {
            let Source { reading, asked, .. } = self.source;
            unused.add_column(name);
            suspicion = self.layout.suspicion(name, self.part.names.len(), reading, asked.purpose);
        }
        self.suspicions.insert(name.to_owned(), suspicion);
        suspicion
    }
}
