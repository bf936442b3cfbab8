//! The page as one document, with nothing to fetch.

use std::io::{self, Write};

const ANSWERS: &str = "{answers}";

macro_rules! scripts {
    ($($name:literal),*) => {
        concat!("\"use strict\";\n", $(include_str!(concat!("../page/", $name, ".js")),)*)
    };
}

const SCRIPT: &str = scripts!(
    "common",
    "state",
    "timeline",
    "navigation",
    "cursor",
    "profile",
    "ranges",
    "changes",
    "inspector",
    "main"
);

/// What comes before and after the JSON list of saved answers.
fn halves() -> (String, String) {
    let mut before = include_str!("../page/index.html")
        .replace("{nonce}", &uuid::Uuid::new_v4().simple().to_string())
        .replace("{style}", include_str!("../page/style.css"))
        .replace("{script}", SCRIPT);
    let place = before.find(ANSWERS).expect("the page has a place for them");
    let after = before[place + ANSWERS.len()..].into();
    before.truncate(place);
    (before, after)
}

/// The page that asks a server.
pub fn served() -> String {
    let (before, after) = halves();
    format!("{before}[]{after}")
}

/// Writes the page with pairs of a question and its answer in it, as they come.
pub struct SavedPage<'a> {
    out: &'a mut dyn Write,
    separator: &'static str,
    after: String,
}

impl<'a> SavedPage<'a> {
    pub fn new(out: &'a mut dyn Write) -> io::Result<Self> {
        let (before, after) = halves();
        write!(out, "{before}[")?;
        Ok(Self { out, separator: "", after })
    }

    /// `pair` is JSON.
    pub fn add(&mut self, pair: &str) -> io::Result<()> {
        let separator = std::mem::replace(&mut self.separator, ",");
        // Without a `<`, no name can end the element that it is in.
        write!(self.out, "{separator}{}", pair.replace('<', "\\u003c"))
    }

    pub fn finish(self) -> io::Result<()> {
        write!(self.out, "]{}", self.after)
    }
}
