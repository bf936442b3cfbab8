//! Columns as wide as their contents.

use std::io::{Result, Write};

use rustc_hash::FxHashMap;
use stackloom_model::printable;

pub struct Table {
    flush_right: Vec<bool>,
    rows: Vec<Vec<String>>,
    /// By row: the column under which its subtitle starts, and the text.
    subtitles: FxHashMap<usize, (usize, String)>,
}

impl Table {
    /// A heading that starts with `>` makes its column flush right. Blank headings are not shown.
    pub fn new(headings: &[&str]) -> Self {
        let flush_right = headings.iter().map(|heading| heading.starts_with('>')).collect();
        let mut table = Self { flush_right, rows: Vec::new(), subtitles: FxHashMap::default() };
        let headings = headings.iter().map(|heading| heading.trim_start_matches('>'));
        if headings.clone().any(|heading| !heading.is_empty()) {
            table.row(headings);
        }
        table
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        self.rows.push(cells.into_iter().map(|cell| printable(cell.as_ref()).into()).collect());
    }

    /// A row with text only in the last column.
    pub fn note(&mut self, text: &str) {
        self.row(std::iter::repeat_n("", self.flush_right.len() - 1).chain([text]));
    }

    /// A line under the latest row, which starts in one column and widens none.
    pub fn subtitle(&mut self, column: usize, text: &str) {
        self.subtitles.insert(self.rows.len() - 1, (column, printable(text).into()));
    }

    pub fn write(&self, out: &mut dyn Write) -> Result<()> {
        // One very long cell sticks out, and does not push its whole column aside.
        const WIDEST: usize = 72;
        let mut widths = vec![0; self.flush_right.len()];
        for row in &self.rows {
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = cell.chars().count().min(WIDEST).max(*width);
            }
        }
        for (number, row) in self.rows.iter().enumerate() {
            let mut line = String::new();
            for ((cell, &width), &flush_right) in row.iter().zip(&widths).zip(&self.flush_right) {
                line += &if flush_right {
                    format!("  {cell:>width$}")
                } else {
                    format!("  {cell:width$}")
                };
            }
            writeln!(out, "{}", line.trim_end())?;
            if let Some((column, text)) = self.subtitles.get(&number) {
                let indent: usize = widths[..*column].iter().map(|width| width + 2).sum();
                writeln!(out, "{:indent$}    {text}", "")?;
            }
        }
        Ok(())
    }
}
