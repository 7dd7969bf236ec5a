//! The ways in which a file lays out its rows.

/// More than a sheet can have. Each sheet's rows are numbered from a multiple of it.
pub(super) const SHEET_ROWS: usize = 1 << 21;

/// Where in a file the rows are.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Shape {
    /// One after another.
    Rows,
    /// In a JSON array on one line.
    Array,
    /// The file is one JSON object with a column's usual name.
    Row,
    /// The same with no such name.
    Settings,
    /// In the list that is this member of a JSON object. Rows that are lists have these names.
    Listed { member: usize, names: Vec<String> },
    /// Each member of a JSON object is a row.
    Keyed,
    /// Each member of a JSON object is a column.
    Columns,
    /// In these sheets of a workbook.
    Sheets(Vec<String>),
    /// A word on each line of so many fields, of which these are usually the word and its tag.
    Sentences { width: usize, words: usize, tags: Option<usize>, has_entities: bool },
}

impl Shape {
    /// What the `number` of a row stands for.
    pub fn place(&self, number: usize) -> String {
        match self {
            Self::Rows | Self::Row | Self::Settings | Self::Sentences { .. } => {
                format!("line {number}")
            }
            Self::Sheets(names) if names.len() > 1 => {
                let (sheet, row) = (number / SHEET_ROWS, number % SHEET_ROWS);
                format!("sheet {:?}, row {row}", names[sheet.min(names.len() - 1)])
            }
            _ => format!("row {number}"),
        }
    }
}
