//! The page as one document, with nothing to fetch.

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

/// `answers` is a JSON list of pairs of a question and its answer; empty if there is a server.
pub fn page(answers: &str) -> String {
    include_str!("../page/index.html")
        .replace("{nonce}", &uuid::Uuid::new_v4().simple().to_string())
        .replace("{style}", include_str!("../page/style.css"))
        .replace("{script}", SCRIPT)
        // Without a `<`, no name can end the element that it is in.
        .replace("{answers}", &answers.replace('<', "\\u003c"))
}
